"""Starting, reloading, logging and talking to a service manager."""

import errno
import os
import re
import socket

import pytest

from harness import Daemon, build_path, run, wait_until
from harness.clients import await_log, tenant_section, tenant_socket
from harness.process import DEADLINE
from harness.rpc import Connection, refused
from harness.verbs import Endpoint, Opcode, WcStatus


def verbsd(*arguments):
    return run([build_path("daemon/verbsd"), *arguments], check=False)


def test_a_second_daemon_refuses_to_start(daemon):
    with Connection(daemon.socket) as client:
        second = verbsd("--socket", daemon.socket, "--config", daemon.config_path)
        assert second.returncode != 0
        assert str(daemon.socket) in second.stderr
        with Connection(daemon.socket) as later:
            assert client.id in [entry.id for entry in later.listing("clients")]


def test_a_stale_socket_is_replaced(daemon):
    daemon.kill()
    assert daemon.socket.exists()
    daemon.start()
    with Connection(daemon.socket) as client:
        assert Endpoint(client).pd


def test_a_file_that_is_no_socket_is_left_alone(tmp_path):
    path = tmp_path / "notes"
    path.write_text("precious")
    result = verbsd("--socket", path, "--config", os.devnull)
    assert result.returncode != 0 and str(path) in result.stderr
    assert path.read_text() == "precious"


def test_soft_off_takes_the_built_in_device_away():
    with Daemon(soft="off") as daemon, Connection(daemon.socket) as client:
        assert "soft0" not in [device.name for device in client.listing("devices")]


def test_check_config_prints_the_effective_settings(tmp_path):
    path = tmp_path / "verbsd.conf"
    path.write_bytes(b'\xef\xbb\xbf[Quota]\r\n  QPs = "7" # few\r\nregistered_bytes=2048M\r\n')
    result = verbsd("--check-config", "--config", path)
    assert result.returncode == 0
    assert {"qps = 7", "registered_bytes = 2 GiB", "[ceilings]"} <= set(result.stdout.splitlines())


@pytest.mark.parametrize("mode", ["--check-config", "--soft=on"])
def test_a_bad_file_is_reported_with_line_and_cause(tmp_path, mode):
    path = tmp_path / "verbsd.conf"
    path.write_text("[quota]\n\nregistred_bytes = 1G\n")
    result = verbsd(mode, "--config", path, "--socket", tmp_path / "s")
    assert result.returncode != 0
    assert f"{path}:3" in result.stderr and "registered_bytes" in result.stderr
    assert not (tmp_path / "s").exists()


def await_limit(client, name, limit):
    wait_until(lambda: client.usage()[name].limit == limit, "the new limit")


def test_a_good_reload_drops_no_client():
    with (Daemon(tenant_section("old")) as daemon, Connection(daemon.socket) as client,
          Connection(tenant_socket(daemon, "old")) as tenant):
        near, far = Endpoint(client), Endpoint(tenant)
        near.connect(far)
        daemon.reload("[quota]\nqps = 0\n" + tenant_section("old", "qps = 9")
                      + tenant_section("new"))
        await_limit(client, "qps", 0)
        await_limit(tenant, "qps", 9)

        with refused(errno.EDQUOT, "qps"):
            near.create_qp()
        far.post_recv()
        near.post_send(Opcode.SEND)
        assert far.completion().status == WcStatus.SUCCESS
        with Connection(tenant_socket(daemon, "new")) as newcomer:
            assert newcomer.listing("clients")[0].tenant == "new"


def test_a_removed_tenant_keeps_its_clients_but_gets_no_more():
    with (Daemon(tenant_section("old")) as daemon,
          Connection(path := tenant_socket(daemon, "old")) as tenant):
        endpoint = Endpoint(tenant)
        daemon.reload("")
        wait_until(lambda: not path.exists(), "the socket to go")
        assert tenant.query_device(handle=endpoint.context).max_qp
        assert [client.id for client in tenant.listing("clients")] == [tenant.id]


@pytest.mark.parametrize("fault, logged", [
    ("qsp = 1\n", "verbsd.conf:3"),
    ("[tenant web]\nsocket = {folder}/log/web/verbsd.sock\n", "/log/web"),
])
def test_a_bad_reload_keeps_the_old_settings(fault, logged):
    with Daemon("[quota]\npds = 5\n") as daemon, Connection(daemon.socket) as client:
        daemon.reload(f"[quota]\npds = 6\n{fault}")
        await_log(daemon, logged)
        assert client.usage()["pds"].limit == 5
        daemon.reload("[quota]\npds = 7\n")
        await_limit(client, "pds", 7)


def be_refused(daemon, client):
    with refused(errno.ENODEV):
        client.open_device(name="absent0")


def come_and_go(daemon, client):
    Connection(daemon.socket).close()


def send_a_broken_frame(daemon, client):
    with Connection(daemon.socket, greet=False) as other:
        other.socket.sendall(b"\xff" * 4)
        other.replies_until_closed()


@pytest.mark.parametrize("provoke", [be_refused, come_and_go, send_a_broken_frame])
def test_a_client_cannot_flood_the_log(provoke):
    with Daemon("[daemon]\nlog_level = info\n") as daemon, Connection(daemon.socket) as client:
        for _ in range(1000):
            provoke(daemon, client)
        # The next line that gets through says how many did not.
        wait_until(lambda: provoke(daemon, client) or re.search(r"suppressed \d+", daemon.log()),
                   "a note on the suppressed lines")
        assert 10 < daemon.log().count("\n") < 700


class Manager:
    """Stands in for systemd's end of sd_notify()."""

    def __init__(self):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind("")  # the kernel picks an abstract name
        self.socket.settimeout(DEADLINE)
        self.environment = {"NOTIFY_SOCKET": "@" + self.socket.getsockname()[1:].decode()}
        self._lines = []

    def expect(self, pattern):
        while True:
            self._lines = self._lines or self.socket.recv(4096).decode().splitlines()
            if re.fullmatch(pattern, self._lines.pop(0)):
                return


def test_the_service_manager_hears_of_each_stage():
    manager = Manager()
    with manager.socket, Daemon(environment=manager.environment) as daemon:
        manager.expect("READY=1")
        with Connection(daemon.socket):
            manager.expect(r"STATUS=.*\b1 client.*")
        for config in ("[quota]\nqps = 1\n", "nonsense"):
            daemon.reload(config)
            manager.expect("RELOADING=1")
            manager.expect("READY=1")
        daemon.process.terminate()
        manager.expect("STOPPING=1")
        daemon.process.wait(DEADLINE)


def test_the_watchdog_is_fed():
    manager = Manager()
    with manager.socket, Daemon(environment={**manager.environment, "WATCHDOG_USEC": "200000"}):
        for _ in range(3):
            manager.expect("WATCHDOG=1")
