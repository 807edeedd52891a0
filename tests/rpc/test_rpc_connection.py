"""The greeting, framing, pipelining and paging."""

import errno
import socket
import struct
import threading

import pytest

from harness.rpc import MAX_FRAME, Connection, Refused, frame, pb, refused


def test_a_newer_client_gets_what_both_sides_know(shared_daemon):
    with Connection(shared_daemon.socket, version=7, features=2**64 - 1) as client:
        assert client.welcome.version == 1
        assert client.welcome.features & pb.FEATURE_RINGS
        assert not client.welcome.features >> 32
        assert client.welcome.daemon_version


def test_features_are_not_forced_on_a_client(client, far):
    assert client.welcome.features == 0
    assert client.id != far.connection.id


def test_version_0_is_refused(shared_daemon):
    with pytest.raises(Refused, match="version"):
        Connection(shared_daemon.socket, version=0)


def test_hello_must_come_first(shared_daemon):
    with Connection(shared_daemon.socket, greet=False) as client:
        with pytest.raises(Refused, match="hello"):
            client.open_device(name="soft0")


def test_a_request_from_the_future_is_refused_and_the_connection_stays(client, near):
    field_1000 = b"\xc2\x3e\x00"
    body = pb.Request(id=99).SerializeToString() + field_1000
    client.socket.sendall(struct.pack("<I", len(body)) + body)
    reply = client.receive()
    assert (reply.id, reply.error) == (99, errno.EOPNOTSUPP)
    assert near.pd


def test_pipelined_requests_take_effect_and_are_answered_in_order(client, near):
    # Registration runs on a worker, and must still not be overtaken.
    mr = {"pd": near.pd, "extents": [near.buffer.extent()]}
    ids = [client.send("reg_mr", **mr), client.send("alloc_pd", handle=0),
           client.send("destroy", handle=near.pd), client.send("reg_mr", **mr)]
    replies = [client.receive() for _ in ids]
    assert [reply.id for reply in replies] == ids
    assert [reply.error for reply in replies] == [0, errno.EINVAL, 0, errno.ESTALE]
    assert sum(entry.count for entry in replies[2].destroyed.counts) == 2


def test_more_replies_than_the_socket_holds_all_arrive(client, near):
    requests = [client.request("read_mr", mr=near.mr.handle, length=16384) for _ in range(500)]
    sender = threading.Thread(target=client.socket.sendall, args=[b"".join(map(frame, requests))])
    sender.start()
    replies = [client.receive() for _ in requests]
    sender.join()
    assert [(reply.id, len(reply.data)) for reply in replies] == [(r.id, 16384) for r in requests]


def test_a_frame_may_arrive_a_byte_at_a_time(client, near, far):
    for byte in frame(client.request("alloc_pd", handle=near.context)):
        client.socket.send(bytes([byte]))
        far.connection.get_status()
    assert client.receive().created.handle


def test_requests_sent_before_a_half_close_are_answered_in_order(client, near):
    ids = [client.send("alloc_pd", handle=near.context) for _ in range(20)]
    client.socket.shutdown(socket.SHUT_WR)
    assert [reply.id for reply in client.replies_until_closed() if reply.id] == ids


def test_a_long_list_comes_in_pages(client, near):
    handles = {near.context}
    for _ in range(60):
        for _ in range(100):
            client.send("alloc_pd", handle=near.context)
        handles |= {client.receive().created.handle for _ in range(100)}
    assert len(handles) == 6001
    assert client.list_objects(client=client.id).next != 0
    listed = [item.handle for item in client.listing("objects", client=client.id)]
    assert sorted(listed) == sorted(handles)


def test_many_clients_are_each_listed_once(shared_daemon, client):
    others = [Connection(shared_daemon.socket) for _ in range(600)]
    listed = sorted(entry.id for entry in client.listing("clients"))
    assert listed == sorted(other.id for other in [client, *others])
    for other in others:
        other.close()


@pytest.mark.parametrize("what", ["devices", "accounts", "clients", "objects"])
def test_a_cursor_past_the_end_gives_an_empty_last_page(client, near, what):
    fields = {"client": client.id} if what == "objects" else {}
    page = client.call(f"list_{what}", cursor=2**64 - 1, **fields)
    assert (len(getattr(page, what)), page.next) == (0, 0)


def test_listing_the_objects_of_nobody(client):
    with refused(errno.ESRCH, "client"):
        client.list_objects(client=2**40)


@pytest.mark.parametrize("data", [
    pytest.param(struct.pack("<I", MAX_FRAME + 1), id="one byte too long"),
    pytest.param(b"\xff" * 4, id="4 GiB"),
    pytest.param(struct.pack("<I", 3) + b"\xff" * 3, id="no protobuf"),
    pytest.param(struct.pack("<I", 4) + b"\x08\x01\x1a\x7f", id="cut short"),
    pytest.param(b"GET / HTTP/1.1\r\n\r\n", id="another protocol"),
])
def test_a_broken_frame_closes_that_connection_only(client, near, far, data):
    assert far.pd
    client.socket.sendall(data)
    (last_reply,) = client.replies_until_closed()
    assert last_reply.id == 0 and last_reply.error and "frame" in last_reply.reason
    assert far.connection.alloc_mw(pd=far.pd, type=1).handle


def test_the_largest_frame_is_read(client):
    request = client.request("open_device", name="x" * (MAX_FRAME - 100))
    request.open_device.name += "x" * (MAX_FRAME - request.ByteSize())
    assert request.ByteSize() == MAX_FRAME
    client.socket.sendall(frame(request))
    reply = client.receive()
    assert (reply.id, reply.error) == (request.id, errno.ENODEV)
