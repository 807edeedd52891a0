"""Kills the client at each step, and the client or the daemon in the middle of a device call."""

import contextlib
import errno
import itertools
import os
import re
import signal

import pytest

from faulty import FaultyDaemon
from harness import wait_until
from harness.card import CARD
from harness.clients import await_log
from harness.process import DEADLINE
from harness.rpc import Connection
from harness.verbs import PAGE, Endpoint
from scenario import SCENARIOS, traffic

SLOW_CALLS = ["open_context", "reg_mr", "open_xrcd", "create_ah", "modify_qp", "dereg_mr",
              "close_context"]


def fork_client(daemon, scenario, last_request=None):
    """It dies by SIGKILL once it has sent request number `last_request`, or else exits with 0."""
    if pid := os.fork():
        return pid
    status, numbers, kept = 1, itertools.count(), []

    class Doomed(Connection):
        def receive(self):
            kept.append(self)
            if next(numbers) == last_request:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().receive()

    try:
        scenario(lambda: Doomed(daemon.socket), daemon.device)
        status = 0
    finally:
        os._exit(status)


@contextlib.contextmanager
def stuck_client(daemon):
    """Waits until a worker is inside the held call. Leaving kills the client."""
    pid = fork_client(daemon, traffic)
    try:
        wait_until(lambda: daemon.control.held, "the call to be in flight")
        yield
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


@pytest.fixture(scope="module")
def blocking():
    with FaultyDaemon(device=CARD) as daemon:
        yield daemon


@pytest.mark.parametrize("device, scenario", [(device, scenario) for device in SCENARIOS
                                              for scenario in SCENARIOS[device]])
def test_client_killed_at_each_request(device, scenario):
    with FaultyDaemon(device=device) as daemon:
        for step in itertools.count():
            pid = fork_client(daemon, scenario, step)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            daemon.await_baseline()
            if status != -signal.SIGKILL:
                break
    assert status == 0 and step > 20


@pytest.mark.parametrize("call", SLOW_CALLS)
def test_client_killed_during_a_slow_call(blocking, call):
    with blocking.control.holding_up(call):
        with stuck_client(blocking):
            assert blocking.charges()["contexts"] >= 1
        # The loop serves on, and frees nothing that the worker may be using.
        assert blocking.observer.get_status().clients >= 1
        assert blocking.control.held and blocking.charges()["contexts"] >= 1
        if call in ("reg_mr", "dereg_mr"):
            assert blocking.charges()["registered_bytes"] >= 4 * PAGE
            assert blocking.memfd_mappings() >= 1
    blocking.await_baseline()


def destroyed_kinds(daemon, client):
    return re.findall(rf"client {client.id} .*: destroyed (\w+)", daemon.log())


def test_sigterm_during_a_slow_registration():
    with FaultyDaemon(device=CARD, log_level="debug") as daemon:
        with Connection(daemon.socket) as client:
            end = Endpoint(client, CARD)
            request = {"pd": end.pd, "extents": [end.buffer.extent()]}
            with daemon.control.holding_up("reg_mr"):
                client.send("reg_mr", **request)
                wait_until(lambda: daemon.control.held, "the registration to be in flight")
                daemon.process.terminate()
                assert [reply.error for reply in client.replies_until_closed()] == [errno.ESHUTDOWN]
                await_log(daemon, "stopping")
                assert daemon.control.held and daemon.process.poll() is None
                assert not destroyed_kinds(daemon, client)
            assert daemon.process.wait(DEADLINE) == 0
        assert destroyed_kinds(daemon, client) == ["mr", "pd", "context", "buffer"]


@pytest.mark.parametrize("call", ["open_context", "dereg_mr", "close_context"])
def test_sigterm_during_another_slow_call(call):
    with FaultyDaemon(device=CARD) as daemon:
        with daemon.control.holding_up(call), stuck_client(daemon):
            daemon.process.terminate()
            assert daemon.observer.replies_until_closed()[0].error == errno.ESHUTDOWN
            assert daemon.control.held and daemon.process.poll() is None
        assert daemon.process.wait(DEADLINE) == 0
