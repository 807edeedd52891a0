"""libverbsd against the daemon. The conformance suite covers what the verbs do."""

import re
import subprocess
from collections import Counter

import pytest
from harness import Daemon, build_path, run, wait_until
from harness.clients import tenant_section, tenant_socket


def program(name, *variant):
    return build_path(f"tests/library/{name}", *variant)


def wait_until_empty(daemon):
    wait_until(lambda: daemon.status()["clients"] == 0, "the clients to go")
    assert daemon.status()["objects"] == 0


def test_example(daemon, device):
    output = run([build_path("client/examples/two_processes"), device], env=daemon.env).stdout
    receiver, sender = re.fullmatch(r"process (\d+) received: hello from process (\d+)\n",
                                    output).groups()
    assert receiver != sender
    wait_until_empty(daemon)


@pytest.mark.parametrize("name", ["buffers", "cleanup", "event_order", "forking", "manners",
                                  "room", "submitting"])
def test_cases(cmocka, daemon, name):
    cmocka([program(name)], env=daemon.env)


def test_a_held_tenant_connects_qps(cmocka):
    with Daemon(tenant_section("held", "traffic_classes = 8")) as daemon:
        cmocka([program("held_tenant")],
               env={**daemon.env, "VERBSD_SOCKET": str(tenant_socket(daemon, "held"))})


def test_a_living_child_does_not_keep_its_parents_connection(daemon):
    with subprocess.Popen([program("forking"), "orphan"], env=daemon.env, stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE) as parent:
        assert parent.wait() == 0
        wait_until_empty(daemon)
        assert parent.communicate()[0] == b"outlived\n"


@pytest.mark.parametrize("case", ["killed_while_spinning", "killed_while_waiting"])
def test_killed_daemon(cmocka, daemon, case):
    cmocka([program("daemon_loss"), case, daemon.pid], env=daemon.env)
    daemon.kill()


def test_terminated_daemon(cmocka, daemon):
    cmocka([program("daemon_loss"), "terminated_while_spinning", daemon.pid], env=daemon.env)
    assert daemon.process.wait() == 0


def test_stopped_daemon(cmocka, daemon):
    cmocka([program("daemon_loss"), "stopped_with_timeout", daemon.pid], env=daemon.env)
    wait_until_empty(daemon)


def test_stalls(cmocka, daemon):
    cmocka([program("stalls"), daemon.pid], env=daemon.env)


@pytest.mark.not_quick
def test_system_calls(daemon, tmp_path):
    trace = tmp_path / "trace"
    run(["strace", "-o", trace, program("busy", "release"), daemon.pid], env=daemon.env)
    stretches = trace.read_text().split("getppid(")[1::2]
    posts, polls, blocking, pipelined = (
        Counter(re.findall(r"^(\w+)\(", stretch, re.MULTILINE)) for stretch in stretches)
    # For 4,000 operations each. A look at the socket is due every 4 ms, whatever the work.
    assert posts.pop("write", 0) <= 1 and posts.pop("poll", 0) < 400 and not posts
    assert not polls
    assert (blocking["sendto"], blocking["recvfrom"], blocking["poll"]) == (100, 100, 0)
    assert pipelined["sendto"] < 100


@pytest.mark.not_quick
@pytest.mark.parametrize("name", ["room", "threads"])
def test_threads(cmocka, name):
    with Daemon(variant="tsan") as daemon:
        cmocka([program(name, "tsan")], env=daemon.env)


def test_threads_leave_no_memory_errors(cmocka, daemon):
    cmocka([program("threads")], env=daemon.env)
