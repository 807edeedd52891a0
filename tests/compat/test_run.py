"""verbsctl run: status, signals, messages and the private daemon."""

import contextlib
import json
import os
import pty
import re
import select
import shutil
import signal
import sys
from pathlib import Path

import pytest
from compat_tools import background, verbsctl_run
from harness import Daemon, build_path, run, wait_until

NEVER_OPENED = "never opened an RDMA device"
# Prints its pid and the socket, then lives until it is signalled.
SLEEPER = ["sh", "-c", 'echo "$$ $VERBSD_SOCKET"; exec sleep 120']


def process_state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def children(pid):
    return run(["ps", "-o", "pid=", "--ppid", pid], check=False).stdout.split()


@contextlib.contextmanager
def private_sleeper(prefix=()):
    with background([*prefix, *verbsctl_run("--private"), *SLEEPER]) as verbsctl:
        line = wait_until(lambda: re.search(r"(\d+) (/.*)\n", verbsctl.output()), "the command")
        verbsctl.command, verbsctl.socket = line[1], Path(line[2])
        yield verbsctl


def private_daemon_of(verbsctl_pid):
    (pid,) = [pid for child in children(verbsctl_pid) for pid in children(child)]
    return pid


@pytest.mark.parametrize("status", [0, 1, 42])
def test_exit_status_and_streams_pass_through(daemon, status):
    result = daemon.ctl("run", "--", "sh", "-c", f"cat; exit {status}", input="in", check=False)
    assert (result.returncode, result.stdout) == (status, "in")


@pytest.mark.parametrize("command, status", [("/nonexistent", 127), ("/dev/null", 126)])
def test_a_command_that_cannot_run(daemon, command, status):
    result = daemon.ctl("run", "--private", command, check=False)
    assert result.returncode == status
    assert f"cannot run {command}" in result.stderr
    assert NEVER_OPENED not in result.stderr


@pytest.mark.parametrize("words", [[], ["--private", "--socket", "/nonexistent", "true"]])
def test_usage_errors(daemon, words):
    assert daemon.ctl("run", *words, check=False).returncode == 2


def test_without_a_daemon_it_suggests_private(tmp_path):
    result = run([*verbsctl_run(), "touch", tmp_path / "ran"], check=False)
    assert result.returncode == 1
    assert os.environ["VERBSD_SOCKET"] in result.stderr
    assert "--private" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_a_relative_socket_outlasts_a_change_of_directory(daemon):
    command = [*verbsctl_run("--socket", daemon.socket.name), "sh", "-c", "cd / && ibv_devinfo"]
    assert "soft0" in run(command, cwd=daemon.folder).stdout


def test_only_the_commands_own_devices_silence_the_warning(daemon):
    assert run([*verbsctl_run(), "sh", "-c", "(ibv_devinfo)"], env=daemon.env).stderr == ""
    assert NEVER_OPENED in run([*verbsctl_run(), "ibv_devices"], env=daemon.env).stderr
    stranger = ["env", "-u", "VERBSD_SESSION", "ibv_devinfo"]
    assert NEVER_OPENED in run([*verbsctl_run(), *stranger], env=daemon.env).stderr


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGKILL"])
def test_a_signal_ends_the_command_and_the_private_daemon(name):
    with private_sleeper(["env", "--default-signal"]) as verbsctl:
        daemon = private_daemon_of(verbsctl.pid)
        assert verbsctl.socket.is_socket()
        verbsctl.send_signal(signal.Signals[name])
        assert verbsctl.wait(30) == -signal.Signals[name]
        wait_until(lambda: process_state(verbsctl.command) == process_state(daemon) == "Z"
                   and not verbsctl.socket.parent.exists(), "the run to leave nothing")


def test_a_command_that_handles_a_signal_decides_the_status(daemon):
    script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    with background([*verbsctl_run(), "sh", "-c", script], env=daemon.env) as verbsctl:
        wait_until(lambda: "ready" in verbsctl.output(), "the trap")
        verbsctl.terminate()
        assert verbsctl.wait(30) == 7


def test_ctrl_c_reaches_the_command_once_and_spares_the_daemon():
    program = """
import signal, subprocess
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
signal.sigwait([signal.SIGINT])
subprocess.run(["ibv_devinfo"], check=True)
print("pending:", signal.sigpending())
"""
    master, terminal = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *verbsctl_run("--private"), sys.executable, "-c"]
    with background([*command, program], stdin=terminal) as verbsctl:
        wait_until(lambda: "ready" in verbsctl.output(), "the command")
        os.write(master, b"\x03")
        assert select.select([master], [], [], 30)[0]
        assert verbsctl.wait(30) == 0
        assert "soft0" in verbsctl.output()
        assert "pending: set()" in verbsctl.output()
    os.close(master)
    os.close(terminal)


def test_the_command_inherits_signal_settings_and_descriptors_untouched():
    look = ["sh", "-c", "ls /proc/$$/fd"], ["grep", "^Sig[BI]", "/proc/self/status"]
    prefix = ["env", "--ignore-signal=CHLD,HUP", "--block-signal=USR2"]
    for command in look:
        wrapped = run([*prefix, *verbsctl_run("--private"), *command])
        assert wrapped.stdout == run([*prefix, *command]).stdout


def test_the_private_daemon_does_not_get_the_dropin():
    folder = build_path("client/compat/ibverbs", "release").resolve()
    with private_sleeper(["env", f"LD_LIBRARY_PATH=/nonexistent:{folder}"]) as verbsctl:
        daemon = Path("/proc") / private_daemon_of(verbsctl.pid)
        assert "LD_LIBRARY_PATH=/nonexistent" in (daemon / "environ").read_text().split("\0")
        assert str(folder) not in (daemon / "maps").read_text()


def test_a_private_daemon_that_dies_is_reported():
    with private_sleeper() as verbsctl:
        os.kill(int(private_daemon_of(verbsctl.pid)), signal.SIGKILL)
        wait_until(lambda: "the private daemon died" in verbsctl.output(), "the report")


def test_private_offers_soft0_alone(device):
    output = run([*verbsctl_run("--private"), "ibv_devinfo", "-l"]).stdout
    assert output.split() == ["1", "HCA", "found:", "soft0"]


def test_only_a_private_run_names_verbsctl_as_the_ptracer(daemon):
    show = ["sh", "-c", "echo $PPID $VERBSD_PTRACER"]
    parent, ptracer = run([*verbsctl_run("--private"), *show]).stdout.split()
    assert ptracer == parent
    inherited = daemon.env | {"VERBSD_PTRACER": "1"}
    assert len(run([*verbsctl_run(), *show], env=inherited).stdout.split()) == 1


def test_a_private_daemon_has_no_quotas():
    verbsctl = verbsctl_run()[0]
    status = json.loads(run([*verbsctl_run("--private"), verbsctl, "status", "--json"]).stdout)
    (account,) = status["accounts"]
    assert {use["limit"] for use in account["usage"].values()} == {None}
    limited = {name for name, use in status["ceilings"].items() if use["limit"] is not None}
    assert limited == {"descriptors", "mappings"}  # by the kernel


@pytest.mark.parametrize("options, value", [([], ""), (["--zero-copy"], "1\n")])
def test_zero_copy_is_passed_on(daemon, options, value):
    command = [*verbsctl_run(*options), "printenv", "VERBSD_ZERO_COPY"]
    assert run(command, env=daemon.env, check=False).stdout == value


def test_missing_parts_are_named(tmp_path):
    (tmp_path / "client/cli").mkdir(parents=True)
    verbsctl = shutil.copy(build_path("client/cli/verbsctl"), tmp_path / "client/cli")
    command = [verbsctl, "run", "--private", "true"]
    result = run(command, check=False)
    assert (result.returncode, "libibverbs.so.1" in result.stderr) == (1, True)

    (tmp_path / "client/compat").symlink_to(build_path("client/compat"))
    result = run(command, check=False)
    assert (result.returncode, "daemon/verbsd: No such file" in result.stderr) == (1, True)


def run_careless(daemon, *options):
    return daemon.ctl("run", *options, "--", build_path("tests/compat/careless"))


def test_explain_gives_failures_refusals_and_leftovers(daemon, device):
    daemon.env["VERBSD_TEST_DEVICE"] = device
    failure, refusal, closed, left = run_careless(daemon, "--explain").stderr.splitlines()
    assert re.match(r"verbsctl: careless\[\d+\]: failed: .*lkey 0xbad", failure)
    assert re.match(r"verbsctl: careless\[\d+\]: refused destroy: .*PD", refusal)
    assert re.search(r"closed a device early: .* by PD", closed)
    assert left.endswith("left undestroyed: 1 context, 1 PD, 1 MR, "
                         "1 completion channel, 1 CQ, 2 QPs")


def test_without_explain_it_is_quiet(daemon):
    assert run_careless(daemon).stderr == ""


def test_a_quota_is_enomem_and_is_named_once():
    program = """
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
context, pds = Context(name="soft0"), []
for _ in range(5):
    try:
        pds.append(PD(context))
    except PyverbsRDMAError as error:
        print(error.error_code)
"""
    with Daemon("[quota]\npds = 2\n") as daemon:
        result = run([*verbsctl_run(), sys.executable, "-c", program], env=daemon.env)
    assert result.stdout.split() == ["12"] * 3
    assert len(re.findall(r"^verbsd: .*pds", result.stderr, re.M)) == 1
