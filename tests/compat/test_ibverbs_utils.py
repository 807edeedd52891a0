"""The programs of Debian's ibverbs-utils."""

import re

import pytest
from compat_tools import GID_INDEX, background, run_pair, verbsctl_run
from harness import run, wait_until

ITERATIONS = 50
WAITING = pytest.mark.parametrize("waiting", [[], ["-e"]], ids=["polling", "events"])


def pingpong(kind, device, *options):
    addressing = ["-g", GID_INDEX] if device == "rxe0" else []
    return [f"ibv_{kind}_pingpong", "-d", device, "-n", str(ITERATIONS), *addressing, *options]


def assert_clean_pingpong(outputs):
    for output in outputs:
        assert f"{ITERATIONS} iters in" in output
        assert "invalid data" not in output
        assert "verbsctl:" not in output


def test_devices(daemon, device):
    output = run([*verbsctl_run(), "ibv_devices"], env=daemon.env).stdout
    assert re.search(rf"^\s+{device}\s+(?!0{{16}})[0-9a-f]{{16}}$", output, re.M)


def test_devinfo(daemon, device):
    result = run([*verbsctl_run(), "ibv_devinfo", "-v", "-d", device], env=daemon.env)
    assert f"hca_id:\t{device}" in result.stdout
    assert "PORT_ACTIVE" in result.stdout
    assert re.search(r"GID\[ +0\]:\s+fe80:", result.stdout)
    assert result.stderr == ""


def test_asyncwatch_sees_the_device_go_with_the_daemon(daemon, device):
    with background([*verbsctl_run(), "ibv_asyncwatch", "-d", device], env=daemon.env) as watch:
        wait_until(lambda: f"{device}: async event FD" in watch.output(), "the device to open")
        daemon.kill()
        assert watch.wait(30) == 1
        assert watch.output().count("IBV_EVENT_DEVICE_FATAL") == 1
        assert str(daemon.socket) in watch.output()


@WAITING
@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq"])
def test_pingpong(daemon, device, kind, waiting):
    size = ["-s", "1000"] if kind == "ud" else ["-s", "20000"]
    assert_clean_pingpong(run_pair(pingpong(kind, device, "-c", *size, *waiting), daemon.env))


@pytest.mark.parametrize("options", [["-N"], ["-t"], ["-g", "0"]],
                         ids=["new-send-interface", "timestamps", "by-gid"])
def test_rc_pingpong_options(daemon, options):
    assert_clean_pingpong(run_pair(pingpong("rc", "soft0", "-c", *options), daemon.env))


@WAITING
def test_xsrq_pingpong(daemon, waiting):
    for output in run_pair(pingpong("xsrq", "soft0", *waiting), daemon.env):
        assert output.endswith("success\n")


@pytest.mark.vm
@pytest.mark.parametrize("native_end", ["server_prefix", "client_prefix"])
def test_pingpong_with_the_systems_library(daemon, native_end):
    command = pingpong("rc", "rxe0", "-c", "-e", "-s", "20000")
    assert_clean_pingpong(run_pair(command, daemon.env, **{native_end: []}))
