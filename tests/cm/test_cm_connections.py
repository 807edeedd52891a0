"""Making and ending connections, the same on both devices."""

import errno
import select

import pytest
from harness import wait_until
from harness.cm import (AS_MANY_AS_POSSIBLE, UDP, Channel, Event, Id, Option, address, establish,
                        pair_of)
from harness.rpc import by_kind, refused
from harness.verbs import IOVA, Endpoint, Opcode, QpState, QpType, WcStatus

NO_LISTENER, BY_PEER = 8, 28
COMM_EST = 4


def test_a_connection_carries_its_terms_and_then_data(server, client, device, host):
    listener = server.listen(host)
    near, far = Endpoint(client.connection, device), Endpoint(server.connection, device)
    caller = client.create_id().set(Option.ACK_TIMEOUT, 17).route_to(host, listener.port)
    route = caller.call("query")
    assert (route.device, route.port_num, route.pkey) == (device, 1, 0xffff)
    assert route.path.mtu and route.dgid == near.path()["dgid"]

    caller.shake("connect", qp_num=near.qp.number, private_data=b"hello", responder_resources=2,
                 initiator_depth=5, retry_count=6, rnr_retry_count=3, flow_control=1)
    accepted, request = server.take_request()
    asked = request.param
    assert request.listen_id == listener.handle and request.route.device == device
    assert pair_of(request.route.source) == (host, listener.port)
    assert pair_of(request.route.destination) == (host, caller.port)
    assert asked.private_data == b"hello".ljust(56, b"\0")
    assert asked.qp_num == near.qp.number
    assert (asked.responder_resources, asked.initiator_depth) == (5, 2)
    assert (asked.retry_count, asked.rnr_retry_count, asked.flow_control) == (6, 3, 1)

    accepted.start(far)
    accepted.shake("accept", qp_num=far.qp.number, private_data=b"w" * 196, rnr_retry_count=4,
                   responder_resources=AS_MANY_AS_POSSIBLE, initiator_depth=1)
    answer = caller.expect(Event.CONNECT_RESPONSE).param
    assert (answer.private_data, answer.qp_num) == (b"w" * 196, far.qp.number)
    assert (answer.responder_resources, answer.initiator_depth) == (1, 5)
    rts = caller.call("init_qp_attr", qp_state=QpState.RTS).attr
    assert (rts.max_rd_atomic, rts.retry_cnt, rts.rnr_retry, rts.timeout) == (5, 6, 4, 17)
    caller.start(near)
    caller.call("establish")
    accepted.expect(Event.ESTABLISHED)
    assert accepted.details == {"space": "tcp", "state": "connected",
                                "address": f"{host}:{listener.port}",
                                "peer": f"{host}:{caller.port}"}

    far.buffer.memory[:4] = b"data"
    near.post_send(Opcode.RDMA_READ, near.sge(8, 4), remote_addr=IOVA, rkey=far.mr.rkey)
    assert near.completion().status == WcStatus.SUCCESS
    assert near.buffer.memory[8:12] == b"data"

    caller.call("disconnect")
    accepted.expect(Event.DISCONNECTED)
    accepted.call("disconnect")
    caller.expect(Event.DISCONNECTED)
    caller.call("disconnect")
    assert caller.details["state"] == accepted.details["state"] == "disconnected"


def test_datagram_services_are_found(server, client, device, host):
    listener = server.listen(host, space=UDP)
    server.listen(host, listener.port)  # The other space has ports of its own.
    near, far = Endpoint(client.connection, device), Endpoint(server.connection, device)
    near.qp, far.qp = near.create_qp(qp_type=QpType.UD), far.create_qp(qp_type=QpType.UD)
    caller = client.route_to(host, listener.port, UDP)
    caller.start(near)
    with refused(errno.EINVAL, "181 bytes", "180"):
        caller.shake("connect", private_data=b"q" * 181)
    caller.shake("connect", private_data=b"q" * 180)
    accepted, request = server.take_request()
    assert request.param.private_data == b"q" * 180
    accepted.start(far)
    far.post_recv(far.sge(0, 64))
    with refused(errno.EINVAL, "136"):
        accepted.shake("accept", private_data=b"a" * 137)
    accepted.shake("accept", qp_num=far.qp.number, private_data=b"a")
    found = caller.expect(Event.ESTABLISHED).param
    assert found.private_data == b"a".ljust(136, b"\0")
    assert (found.qp_num, found.qkey) == (far.qp.number, 0x01234567)

    near.buffer.memory[:4] = b"ping"
    near.post_send(Opcode.SEND, near.sge(0, 4), remote_qpn=found.qp_num, remote_qkey=found.qkey,
                   ah=client.connection.create_ah(pd=near.pd, attr=found.ah_attr).handle)
    assert far.completion().byte_len == 44 and far.buffer.memory[40:44] == b"ping"

    unwanted = client.route_to(host, listener.port, UDP)
    unwanted.shake("connect")
    server.take_request()[0].shake("reject")
    assert unwanted.expect(Event.UNREACHABLE).status == 2


def test_on_soft0_a_connected_client_may_call_before_the_server_listens_again(server, client):
    host = "127.0.0.1"
    listener = server.listen(host)
    port = listener.port
    establish(client.route_to(host, port), listener)
    listener.destroy()

    unanswered = client.route_to(host, port)
    unanswered.shake("connect")
    assert unanswered.expect(Event.REJECTED).status == NO_LISTENER

    abandoned, early = client.route_to(host, port), client.route_to(host, port)
    listener = server.create_id().bind(host, port)
    abandoned.shake("connect")
    abandoned.destroy()
    early.shake("connect", private_data=b"early")
    listener.call("listen")
    assert server.take_request()[1].param.private_data.startswith(b"early")


def test_refusals_say_why(server, client, host):
    silent = server.create_id().bind(host)
    caller = client.route_to(host, silent.port)
    caller.shake("connect")
    event = caller.expect(Event.REJECTED)
    assert event.status == NO_LISTENER and "nobody listens" in event.reason

    silent.call("listen")
    caller = client.route_to(host, silent.port)
    with refused(errno.EINVAL, "57 bytes", "56"):
        caller.shake("connect", private_data=b"x" * 57)
    with refused(errno.EINVAL):
        caller.shake("connect", initiator_depth=200)
    caller.shake("connect")
    unwanted, _ = server.take_request()
    for step, limit in (("accept", 196), ("reject", 148)):
        with refused(errno.EINVAL, limit):
            unwanted.shake(step, private_data=b"x" * (limit + 1))
    unwanted.shake("reject", private_data=b"no")
    event = caller.expect(Event.REJECTED)
    assert (event.status, event.param.private_data) == (BY_PEER, b"no".ljust(148, b"\0"))
    with refused(errno.EINVAL, "failed", "accept"):
        unwanted.shake("accept")


def test_an_address_without_a_route_can_be_followed_by_another(client, device, host):
    caller = client.create_id()
    if device == "soft0":
        event = caller.resolve("198.51.100.1", 7471).expect(Event.ADDR_ERROR)
        assert event.status == -errno.EHOSTUNREACH
    else:
        with refused(errno.ENETUNREACH):
            caller.resolve("198.51.100.1", 7471)
    caller.route_to(host, 7471)


def test_calls_out_of_turn_change_nothing(client, host):
    lone = client.create_id()
    for name in ("resolve_route", "connect", "accept", "reject", "establish", "disconnect",
                 "notify"):
        with refused(errno.EINVAL, "idle"):
            lone.call(name)
    with refused(errno.EINVAL, "no device"):
        lone.call("init_qp_attr", qp_state=QpState.INIT)
    with refused(errno.EAFNOSUPPORT, "IPv4 or IPv6"):
        lone.call("bind", address={"ip": bytes(48)})
    with refused(errno.EINVAL, 65536):
        lone.bind(host, 65536)
    with refused(errno.EINVAL, "family"):
        lone.resolve(host, 7471, source=address("::"))
    with refused(errno.ENOSYS, "option 9"):
        lone.set(9, 1)
    with refused(errno.EPROTONOSUPPORT, "0x13f"):
        client.create_id(0x13f)
    lone.route_to(host, 7471)
    for name in ("bind", "listen", "resolve_addr"):
        with refused(errno.EINVAL, "route-resolved"):
            lone.call(name)
    with refused(errno.EINVAL, "peer"):
        lone.call("init_qp_attr", qp_state=QpState.RTR)


def test_notify_establishes_ahead_of_the_peer(server, client, host):
    caller = client.route_to(host, server.listen(host).port)
    caller.shake("connect")
    accepted, _ = server.take_request()
    accepted.shake("accept")
    accepted.call("notify", event_type=COMM_EST)
    accepted.expect(Event.ESTABLISHED)
    with refused(errno.EISCONN):
        accepted.call("notify", event_type=COMM_EST)


def test_a_dead_client_disconnects_its_peers_and_frees_its_ports(server, client, host):
    listener = server.listen(host)
    port = listener.port
    caller = client.route_to(host, port)
    establish(caller, listener)
    waiting = Channel(client.connection).route_to(host, port)
    waiting.shake("connect")
    wait_until(lambda: listener.details["waiting"], "the request")

    server.connection.close()
    caller.expect(Event.DISCONNECTED)
    assert waiting.expect(Event.REJECTED).status == BY_PEER
    wait_until(lambda: not client.connection.get_status().clients, "the cleanup")
    client.listen(host, port)


def test_the_backlog_bounds_requests_and_they_go_with_the_listener(server, client, host):
    listener = server.listen(host, backlog=2)
    callers = [Channel(client.connection).route_to(host, listener.port) for _ in range(3)]
    for count, caller in enumerate(callers[:2], 1):
        caller.shake("connect")
        wait_until(lambda: listener.details["waiting"] == count, "the request")
    callers[2].shake("connect")
    assert callers[2].expect(Event.REJECTED).status == BY_PEER

    fetched, _ = server.take_request()
    assert by_kind(listener.destroy(no_cascade=True).counts) == {"cm_id": 2}
    callers[1].expect(Event.REJECTED)
    assert server.poll() is None
    fetched.shake("accept")
    callers[0].expect(Event.CONNECT_RESPONSE)


def test_events_migrate_with_their_id(server, client, host):
    listener = server.listen(host)
    caller = client.route_to(host, listener.port)
    caller.shake("connect")
    wait_until(lambda: listener.details["waiting"], "the request")
    other = Channel(server.connection)
    listener.call("migrate", channel=other.handle)
    assert server.poll() is None
    accepted, _ = other.take_request()

    with refused(errno.EBUSY):
        server.connection.destroy(handle=other.handle, no_cascade=True)
    assert by_kind(server.connection.destroy(handle=server.handle).counts) == {"cm_channel": 1}
    destroyed = server.connection.destroy(handle=other.handle)
    assert by_kind(destroyed.counts) == {"cm_channel": 1, "cm_id": 2}
    caller.expect(Event.REJECTED)
    with refused(errno.ESTALE):
        accepted.call("query")


def test_no_event_is_lost_to_a_client_that_does_not_read(client):
    ids = [client.create_id().resolve("127.0.0.1", 7471) for _ in range(600)]
    # Each of these draws an announcement, until the socket is full.
    assert [client.poll().id for _ in ids[:-1]] == [lone.handle for lone in ids[:-1]]
    while select.select([client.events.socket], [], [], 0.1)[0]:
        assert client.events.receive().cm_channel == client.handle
    assert client.poll().id == ids[-1].handle


def test_an_error_is_fetched_before_the_next_try(client):
    caller = client.create_id().resolve("198.51.100.1", 7471)
    with refused(errno.EBUSY, "ADDR_ERROR"):
        caller.resolve("198.51.100.1", 7471)


@pytest.mark.parametrize("leaver, accepts, heard", [
    ("caller", False, Event.REJECTED), ("caller", True, Event.REJECTED),
    ("callee", False, Event.REJECTED), ("callee", True, Event.DISCONNECTED)])
def test_an_end_that_leaves_midway_is_heard_of(server, client, leaver, accepts, heard):
    caller = client.route_to("::1", server.listen("::1").port)
    caller.shake("connect")
    callee = Id(server, server.expect(Event.CONNECT_REQUEST).id)
    if accepts:
        callee.shake("accept")
        caller.expect(Event.CONNECT_RESPONSE)
    gone, left = (caller, callee) if leaver == "caller" else (callee, caller)
    gone.destroy()
    left.expect(heard)
    left.call("disconnect")
