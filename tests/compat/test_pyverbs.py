"""rdma-core's own tests. docs/drop-in.md says why the others do not pass."""

import json
import os
import sys
from pathlib import Path

import pytest
from compat_tools import GID_INDEX, verbsctl_run
from harness import IN_VM, run

HERE = Path(__file__).parent
KNOWN_FAILURES = {
    "test_rdmacm.CMTestCase.test_rdmacm_async_ex_leave_multicast_traffic",
    "test_rdmacm.CMTestCase.test_rdmacm_async_ex_multicast_traffic",
    "test_rdmacm.CMTestCase.test_rdmacm_async_multicast_traffic",
    "test_shared_pd.SharedPDTestCase.test_imported_rc_ex_rdma_write",
}


def must_pass(device):
    rows = [line.split() for line in (HERE / "pyverbs-passing.txt").read_text().splitlines()]
    return [name for name, *only in rows if name != "#" and only in ([], [device])]


@pytest.fixture
def one_emulated_cpu():
    """Each message waits for the daemon, and a busy host is slow to run another emulated CPU."""
    allowed = os.sched_getaffinity(0)
    if IN_VM:
        os.sched_setaffinity(0, {min(allowed)})
    yield
    os.sched_setaffinity(0, allowed)


@pytest.mark.timeout(600)
def test_pyverbs(one_emulated_cpu, daemon, device, tmp_path):
    expected = must_pass(device)
    # On soft0 the whole suite runs, to show that nothing crashes or hangs.
    selection = [] if device == "soft0" else expected
    runner = [sys.executable, HERE / "pyverbs_runner.py", tmp_path, device, GID_INDEX]
    run([*verbsctl_run(), *runner, *selection], env=daemon.env, timeout=560)
    results = json.loads((tmp_path / "results.json").read_text())

    surprises = {name: results.get(name, ["missing", ""]) for name in expected}
    surprises |= {name: result for name, result in results.items()
                  if result[0] == "failed" and name not in KNOWN_FAILURES}
    report = "\n".join(f"{name} {outcome}: {details}"
                       for name, (outcome, details) in surprises.items() if outcome != "passed")
    assert not report, report
