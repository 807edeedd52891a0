"""rdma-core's own tests. docs/drop-in.md says why the others do not pass."""

import json
import os
import sys
from pathlib import Path

import pytest
from compat_tools import GID_INDEX, verbsctl_run
from harness import IN_VM, run
from harness.network import ROCE, network

HERE = Path(__file__).parent
KNOWN_FAILURES = {
    "test_rdmacm.CMTestCase.test_rdmacm_async_ex_leave_multicast_traffic",
    "test_rdmacm.CMTestCase.test_rdmacm_async_ex_multicast_traffic",
    "test_rdmacm.CMTestCase.test_rdmacm_async_multicast_traffic",
    "test_shared_pd.SharedPDTestCase.test_imported_rc_ex_rdma_write",
}


def must_pass(device):
    rows = [line.split() for line in (HERE / "pyverbs-passing.txt").read_text().splitlines()]
    return [name for name, *only in rows if name != "#" and (not only or device in only)]


@pytest.fixture
def one_emulated_cpu():
    """Each message waits for the daemon, and a busy host is slow to run another emulated CPU."""
    allowed = os.sched_getaffinity(0)
    if IN_VM:
        os.sched_setaffinity(0, {min(allowed)})
    yield
    os.sched_setaffinity(0, allowed)


def check_suite(prefix, device, tmp_path, **options):
    expected = must_pass(device)
    # On the built-in devices the whole suite runs, to show that nothing crashes or hangs.
    selection = expected if device == "rxe0" else []
    runner = [sys.executable, HERE / "pyverbs_runner.py", tmp_path, device, GID_INDEX]
    run([*prefix, *runner, *selection], timeout=560, **options)
    results = json.loads((tmp_path / "results.json").read_text())

    surprises = {name: results.get(name, ["missing", ""]) for name in expected}
    surprises |= {name: result for name, result in results.items()
                  if result[0] == "failed" and name not in KNOWN_FAILURES}
    report = "\n".join(f"{name} {outcome}: {details}"
                       for name, (outcome, details) in surprises.items() if outcome != "passed")
    assert not report, report


@pytest.mark.timeout(600)
def test_pyverbs(one_emulated_cpu, daemon, device, tmp_path):
    check_suite(verbsctl_run(), device, tmp_path, env=daemon.env)


def test_pyverbs_on_roce(tmp_path):
    """On an interface of its own, from which the tests of rdma_cm take their address."""
    with network() as (host, _):
        check_suite([*host.prefix, *verbsctl_run("--private", "--roce", "eth0")], ROCE, tmp_path)
