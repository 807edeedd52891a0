"""What an administrator relies on when things go wrong: room for root, reloads, true metrics."""

import contextlib
import errno
import os
import re
import shutil

import pytest

from harness import Daemon, build_path, run
from harness.clients import ALICE, OPEN_TO_ALL, await_log, tenant_section, tenant_socket
from harness.rpc import Connection, EventSocket, Refused, pb, refused

# As root they need no virtual machine.
needs_root = pytest.mark.vm if os.geteuid() else lambda test: test

# The log is a file, so no folder can be made in it.
BAD_TENANT = "[tenant bad]\nsocket = {folder}/log/bad/verbsd.sock\n"


def fill_with_connections(stack, path):
    made = []
    with pytest.raises(Refused, match="ceiling"):
        for _ in range(300):
            made.append(stack.enter_context(Connection(path)))
    return made


@needs_root
@pytest.mark.parametrize("ceiling, wrapper", [
    ("connections = 20", []), ("descriptors = 20", []), ("", ["prlimit", "--nofile=64"])])
def test_root_gets_in_when_a_tenant_has_filled_a_ceiling(ceiling, wrapper):
    with (Daemon(f"[ceilings]\n{ceiling}\n" + tenant_section("web"), wrapper=wrapper) as daemon,
          contextlib.ExitStack() as stack):
        held = fill_with_connections(stack, tenant_socket(daemon, "web"))
        assert daemon.status()["clients"] == len(held)
        for command in "tree", "metrics", "reload":
            daemon.ctl(command)
        stack.enter_context(Connection(daemon.socket)).watch(fd=EventSocket())
        daemon.ctl("kick", str(held[0].id))
        assert len(fill_with_connections(stack, daemon.socket)) <= 17


@needs_root
def test_root_gets_in_under_ceilings_that_were_lowered_below_the_use():
    with Daemon(tenant_section("web")) as daemon, contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(Connection(tenant_socket(daemon, "web")))
        daemon.reload_and_wait("[ceilings]\nconnections = 1\ndescriptors = 1\nreply_bytes = 0\n")
        root = stack.enter_context(Connection(daemon.socket))
        root.watch(fd=EventSocket())
        requests = [root.send("list_clients") for _ in range(100)]
        assert [root.receive().id for _ in requests] == requests


@pytest.mark.parametrize("fault, cause", [("qsp = 1\n", "verbsd.conf:3"), (BAD_TENANT, "/log/bad")])
def test_a_reload_tells_its_caller_how_it_went(fault, cause):
    with Daemon("[quota]\npds = 5\n") as daemon, Connection(daemon.socket) as client:
        result = daemon.reload_and_wait(f"[quota]\npds = 6\n{fault}", check=False)
        assert result.returncode == 1
        assert cause in result.stderr and "old settings" in result.stderr
        assert client.usage()["pds"].limit == 5
        daemon.reload_and_wait("[quota]\npds = 7\n")
        assert client.usage()["pds"].limit == 7


def test_reloads_that_overlap_are_all_answered_and_do_not_hold_up_a_stop(daemon):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Connection(daemon.socket)) for _ in range(5)]
        sent = [(client, client.send("reload")) for _ in range(4) for client in clients]
        for client, request in sent:
            assert client.receive() == pb.Reply(id=request)
        for client in clients * 50:
            client.send("reload")
        daemon.stop()


@needs_root
def test_others_may_not_reload():
    with Daemon(OPEN_TO_ALL + tenant_section("web")) as daemon:
        for path, user in (daemon.socket, ALICE), (tenant_socket(daemon, "web"), None):
            with Connection(path, user=user) as client, refused(errno.EPERM, "root"):
                client.reload()


def test_a_reload_logs_only_what_changed():
    with Daemon("[quota]\npds = 5\nqps = 9\n[user 7]\npds = 6\n") as daemon:
        for _ in range(2):
            daemon.reload_and_wait("[quota]\nqps = 9\npds = 6\n[user 8]\n")
        await_log(daemon, "nothing changed")
        assert re.findall(r"(?:added|removed) .*", daemon.log()) == [
            "removed [quota] pds = 5", "added [quota] pds = 6", "removed [user 7]",
            "removed [user 7] pds = 6", "added [user 8]"]


def test_a_tenant_without_a_socket_keeps_no_other_down():
    with Daemon(BAD_TENANT + tenant_section("web")) as daemon:
        with Connection(tenant_socket(daemon, "web")) as web:
            assert not web.get_status().HasField("health")
        await_log(daemon, "tenant bad has no socket")
        assert "/log/bad" in daemon.status()["down_tenants"]["bad"]
        assert re.search("tenant bad has no socket: .*/log/bad", daemon.ctl("status").stdout)
        assert "\nverbsd_down_tenants 1\n" in daemon.ctl("metrics").stdout

        result = daemon.reload_and_wait(BAD_TENANT + tenant_section("db"), check=False)
        assert result.returncode == 1 and "tenant bad has no socket" in result.stderr
        Connection(tenant_socket(daemon, "db")).close()

        daemon.reload_and_wait(tenant_section("bad"))
        Connection(tenant_socket(daemon, "bad")).close()
        assert daemon.status()["down_tenants"] == {}


def test_a_reload_replaces_a_socket_that_was_deleted():
    with Daemon(tenant_section("web")) as daemon:
        path = tenant_socket(daemon, "web")
        shutil.rmtree(path.parent)
        daemon.ctl("reload")
        Connection(path).close()


def one_card():
    return build_path("tests/system/verbsd-one-card")


@pytest.mark.parametrize("environment, offered", [
    ({}, ["card0"]), ({"CARD_REFUSAL": "its driver is unknown"}, ["card0", "soft0"])])
def test_soft_auto_counts_only_usable_devices(environment, offered):
    with (Daemon(executable=one_card(), soft="auto", environment=environment) as daemon,
          Connection(daemon.socket) as client):
        assert [device.name for device in client.listing("devices")] == offered


def test_warnings_come_from_the_check_the_start_and_a_reload():
    def warned_lines(text):
        return re.findall(r"warning: \S*verbsd.conf:(\d+)", text)

    config = "[device card0]\nusers = 1\n[device soft0]\nusers = 1\n[device Soft0]\nusers = 1\n"
    with Daemon(config, executable=one_card()) as daemon:
        checked = run([one_card(), "--check-config", "--config", daemon.config_path])
        assert warned_lines(checked.stderr) == ["5"] and "warning" not in checked.stdout
        daemon.reload_and_wait("\n" + config)
        await_log(daemon, "reloaded")
        assert warned_lines(daemon.log()) == ["5", "6"]


def test_objects_on_no_device_are_in_the_metrics():
    with Daemon(tenant_section("web")) as daemon:
        with Connection(path := tenant_socket(daemon, "web")) as client:
            client.open_device(name="soft0")
            channel = client.cm_create_channel(fd=EventSocket()).handle
            for _ in range(2):
                client.cm_create_id(channel=channel, port_space=0x106)
            text = daemon.ctl("metrics", "--socket", path).stdout
        assert re.findall(r'verbsd_objects{device="(.*?)".*"(cm_\w+|buffer)"} (\d+)', text) == [
            ("", "buffer", "0"), ("", "cm_channel", "1"), ("", "cm_id", "2")]


@needs_root
def test_refused_connections_are_counted_and_told_what_to_join():
    with Daemon("[access]\ngroups = daemon, 62000\n"
                + tenant_section("web", "groups = 62001")
                + tenant_section("db", "connections = 0")) as daemon:
        with refused(errno.EACCES, "join", "daemon, 62000"):
            Connection(daemon.socket, user=ALICE)
        with refused(errno.EACCES, "join", "62001"):
            Connection(tenant_socket(daemon, "web"), user=ALICE)
        with refused(errno.EDQUOT):
            Connection(tenant_socket(daemon, "db"))
        assert daemon.status()["refused_connections"] == {"access": 2, "limit": 1}
        text = daemon.ctl("metrics").stdout
        assert 'verbsd_refused_connections_total{reason="access"} 2\n' in text
        assert 'verbsd_refused_connections_total{reason="limit"} 1\n' in text


@pytest.mark.parametrize("limit", [8, 12, 63])
def test_too_few_descriptors_are_reported(tmp_path, limit):
    result = run(["prlimit", f"--nofile={limit}", build_path("daemon/verbsd"),
                  "--socket", tmp_path / "s", "--config", os.devnull], check=False, timeout=5)
    assert result.returncode == 1 and "ulimit -n" in result.stderr
