"""A client that misuses its socket or its descriptors harms nobody else."""

import array
import contextlib
import errno
import os
import resource
import socket
import struct

import pytest
from busy_daemon import busy_daemon

from harness import wait_until
from harness.clients import await_log
from harness.load import memory_kib
from harness.rpc import MAX_FRAME, Connection, Refused, frame, refused
from harness.verbs import PAGE, Buffer, Endpoint

MOST_PER_MESSAGE = 253


def send_descriptors(connection, descriptors, data=b"\1", flags=0):
    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
    connection.socket.sendmsg([data], [rights], flags)


def last_reply(connection):
    last = connection.replies_until_closed()[-1]
    assert last.id == 0
    return last


def test_half_a_frame_and_then_silence():
    with busy_daemon() as here:
        for data in (b"\x08", struct.pack("<I", 8), struct.pack("<I", MAX_FRAME) + bytes(100000)):
            for greet in (False, True):
                here.bad(greet=greet).socket.sendall(data)
        slow = here.bad()
        data = frame(slow.request("get_status"))
        slow.socket.sendall(data[:5])
        here.assert_others_are_served()
        slow.socket.sendall(data[5:])
        assert slow.receive().status.clients == 6


def test_replies_that_are_never_read():
    with busy_daemon() as here:
        before = memory_kib(here.daemon, "RssAnon")
        asked = 0
        for _ in range(8):
            end = Endpoint(here.bad())
            region = end.register(Buffer(end.connection, 65536).extent())
            batch = frame(end.connection.request("read_mr", mr=region.handle, length=65536)) * 100
            end.connection.socket.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while end.connection.socket.send(batch) == len(batch):
                    asked += 100 * 65536
        here.assert_others_are_served()
        assert asked > 1 << 30
        assert 0 < here.bad().usage()["reply_bytes"].used <= 8 * MAX_FRAME
        assert memory_kib(here.daemon, "RssAnon") - before < 64 << 10


def test_a_flood_of_connections():
    with busy_daemon("connections = 32") as here:
        before = here.daemon.descriptors()
        flood = [here.bad(greet=False) for _ in range(300)]
        assert "'connections'" in last_reply(flood[-1]).reason
        for _ in range(1000):
            Connection(here.bad_socket, greet=False).close()
        here.assert_others_are_served()
        wait_until(lambda: here.daemon.descriptors() == before + 32)


def test_a_flood_of_descriptors():
    with busy_daemon() as here, open(os.devnull) as file:
        for _ in range(8):
            flooder = here.bad()
            send_descriptors(flooder, [file.fileno()] * MOST_PER_MESSAGE)
            assert "more than 16 descriptors" in last_reply(flooder).reason
        # Those that no request claims are closed, and the connection stays.
        flooder = here.bad()
        for _ in range(20):
            send_descriptors(flooder, [file.fileno()] * 16, frame(flooder.request("get_status")))
            assert not flooder.receive().error
        here.assert_others_are_served()


def test_descriptors_of_the_wrong_type(tmp_path):
    reader, writer = os.pipe()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(str(tmp_path / "s"))
    listener.listen()
    wrong = [reader, writer, listener.detach(), *os.openpty(), os.pidfd_open(os.getpid()),
             os.open(tmp_path, os.O_RDONLY), os.open(tmp_path, os.O_PATH),
             os.open(tmp_path / "file", os.O_RDWR | os.O_CREAT), os.open("/dev/zero", os.O_RDWR),
             *(end.detach() for end in socket.socketpair())]
    with busy_daemon() as here:
        for descriptor in wrong:
            here.bad_resources.callback(os.close, descriptor)
        end = Endpoint(here.bad())
        requests = {"share_buffer": {}, "open_device": {"name": "soft0"}, "watch": {},
                    "create_channel": {"handle": end.context}, "cm_create_channel": {},
                    "attach_wake_page": end.buffer.extent()}
        # The last is the connection's own socket, which must not keep it alive.
        for descriptor in [*wrong, end.connection.socket.fileno()]:
            for name, fields in requests.items():
                with refused(errno.EINVAL):
                    end.connection.call(name, fd=descriptor, **fields)
        here.assert_others_are_served()


def hand_over_as_a_buffer(here, connection, lingering):
    connection.send("share_buffer", fd=lingering.fileno())


def hand_over_out_of_band(here, connection, lingering):
    try:
        send_descriptors(connection, [lingering.fileno()], b"\0", socket.MSG_OOB)
    except OSError as error:
        # A kernel without out-of-band data on Unix sockets leaves only the usual way.
        assert error.errno == errno.EOPNOTSUPP
        send_descriptors(connection, [lingering.fileno()], b"\0")
    connection.socket.sendall(b"\0\0")


def hand_over_behind_a_broken_frame(here, connection, lingering):
    connection.socket.sendall(b"\xff" * 20000)
    send_descriptors(connection, [lingering.fileno()])


def hand_over_inside_an_event_socket(here, connection, lingering):
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with near, far:
        socket.send_fds(near, [b"!"], [lingering.fileno()])
        connection.send("watch", fd=far.fileno())


@pytest.mark.parametrize("hand_over", [
    hand_over_as_a_buffer, hand_over_out_of_band, hand_over_behind_a_broken_frame,
    hand_over_inside_an_event_socket])
def test_descriptors_that_block_on_close(hand_over):
    with busy_daemon() as here:
        connections = [here.bad() for _ in range(4)]
        with here.paused():
            for connection in connections:
                with here.lingering_socket() as lingering:
                    hand_over(here, connection, lingering)
                connection.close()
        here.assert_others_are_served()


def test_connections_that_are_turned_away_with_blocking_descriptors_do_not_pile_up():
    with busy_daemon("descriptors = 1", wrapper=["prlimit", "--nofile=128"]) as here:
        here.bad()
        with here.paused():
            for _ in range(200):
                with Connection(here.bad_socket, greet=False) as unwanted:
                    with here.lingering_socket() as lingering:
                        send_descriptors(unwanted, [lingering.fileno()])
        here.assert_others_are_served()
        assert "cannot accept" not in here.daemon.log()


def test_the_daemon_out_of_descriptors():
    with busy_daemon() as here, open(os.devnull) as file:
        sender = here.bad()
        limits = resource.prlimit(here.daemon.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(here.daemon.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        waiting = here.bad(greet=False)
        await_log(here.daemon, "cannot accept connections for now")
        send_descriptors(sender, [file.fileno()])
        assert "out of descriptors" in last_reply(sender).reason
        here.good.advance()
        resource.prlimit(here.daemon.pid, resource.RLIMIT_NOFILE, limits)
        assert waiting.hello(version=1).version == 1
        here.assert_others_are_served()


def test_the_descriptor_ceiling_follows_the_process_limit():
    with busy_daemon(wrapper=["prlimit", "--nofile=256"]) as here:
        hoarder = here.bad()
        with refused(errno.EDQUOT, "ceiling 'descriptors' is 128"):
            for _ in range(256):
                Buffer(hoarder, PAGE)
        with pytest.raises(Refused, match="ceiling 'descriptors'"):
            here.bad()
        here.good.advance()
