"""A daemon with a good client at work, and a tenant through whose socket the test misbehaves."""

import contextlib
import signal
import socket
import struct
from pathlib import Path

from harness import Daemon, wait_until
from harness.clients import tenant_section, tenant_socket
from harness.load import await_holdings, holdings, load
from harness.rpc import Connection

# Far longer than any test waits.
LINGER_SECONDS = 600


class BusyDaemon:
    def __init__(self, daemon, good, peers):
        self.daemon = daemon
        self.good = good
        self.bad_socket = tenant_socket(daemon, "bad")
        self.peers = peers  # of lingering sockets; they outlast the bad neighbour
        self.bad_resources = contextlib.ExitStack()

    def bad(self, **options):
        return self.bad_resources.enter_context(Connection(self.bad_socket, **options))

    def assert_others_are_served(self):
        """The good client moves verified data and makes requests, and a new one can start."""
        self.good.advance()
        with load(self.daemon.socket, "steady") as newcomer:
            newcomer.advance(2)

    @contextlib.contextmanager
    def paused(self):
        """What the test sends and closes meanwhile is the daemon's alone to close."""
        self.daemon.process.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: ") T " in Path(f"/proc/{self.daemon.pid}/stat").read_text())
            yield
        finally:
            self.daemon.process.send_signal(signal.SIGCONT)

    def lingering_socket(self):
        """Its last close waits for a peer that never reads."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            near = socket.create_connection(listener.getsockname())
            self.peers.enter_context(listener.accept()[0])
        near.setblocking(False)
        near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with contextlib.suppress(BlockingIOError):
            while True:
                near.send(bytes(4096))
        near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, LINGER_SECONDS))
        return near


@contextlib.contextmanager
def busy_daemon(quota="", **options):
    """On leaving, the bad neighbour goes, and must leave nothing behind."""
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon(tenant_section("bad", quota), **options))
        here = BusyDaemon(daemon, stack.enter_context(load(daemon.socket, "steady")), stack)
        here.good.advance(1)
        before = holdings(daemon)
        with here.bad_resources:
            yield here
        await_holdings(daemon, before)
        here.good.advance()
