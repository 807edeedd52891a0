"""libibverbs' conventions, in programs that are linked to the system's library."""

import errno
import subprocess
import sys

import pytest
from compat_tools import background, verbsctl_run
from harness import build_path, run, wait_until


@pytest.mark.parametrize("program", ["conventions", "verbs/domains", "verbs/newer"])
def test_conventions(cmocka, daemon, device, program):
    cmocka([build_path("client/cli/verbsctl"), "run", "--", build_path(f"tests/compat/{program}")],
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


def test_a_refused_mapping_is_explained_once(daemon, tmp_path):
    (tmp_path / "file").write_bytes(bytes(8192))
    program = """
import ctypes, mmap
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
pd, file = PD(Context(name="soft0")), open("file", "r+b")
shared = mmap.mmap(file.fileno(), 8192)
for offset in (0, 4096):
    try:
        MR(pd, 1, 1, address=ctypes.addressof(ctypes.c_char.from_buffer(shared, offset)))
    except PyverbsRDMAError as error:
        print(error.error_code)
"""
    result = run([*verbsctl_run("--zero-copy"), sys.executable, "-c", program], env=daemon.env,
                 cwd=tmp_path)
    assert result.stdout.split() == [str(errno.EOPNOTSUPP)] * 2
    (sentence,) = result.stderr.splitlines()
    assert sentence.startswith("verbsd: ") and "shared" in sentence
