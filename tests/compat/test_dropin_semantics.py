"""libibverbs' conventions, in programs that are linked to the system's library."""

import subprocess
import sys

from compat_tools import background, verbsctl_run
from harness import build_path, wait_until


def test_conventions(cmocka, daemon, device):
    cmocka([build_path("client/cli/verbsctl"), "run", "--", build_path("tests/compat/conventions")],
           env={**daemon.env, "VERBSD_TEST_DEVICE": device})
    wait_until(lambda: daemon.status()["objects"] == 0, "the objects to go")


def test_a_program_outlives_a_restart_of_the_daemon(daemon):
    program = """
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
old = Context(name="soft0")
pd = PD(old)
print("ready", flush=True)
input()
try:
    PD(old)
except PyverbsRDMAError as error:
    print("errno", error.error_code)
PD(Context(name="soft0"))
pd.close()
old.close()
"""
    command = [*verbsctl_run(), sys.executable, "-c", program]
    with background(command, env=daemon.env, stdin=subprocess.PIPE) as process:
        wait_until(lambda: "ready" in process.output(), "the program")
        daemon.stop()
        daemon.start()
        process.communicate(b"\n", timeout=30)
        assert process.returncode == 0
        assert "errno 5" in process.output()
