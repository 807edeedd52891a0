"""Debian's perftest, which also loads libmlx5, libefa and librdmacm."""

import re

import pytest
from compat_tools import GID_INDEX, run_pair

ITERATIONS = 20


def run_perftest(daemon, device, program, *options):
    size = 8 if "atomic" in program else 1024
    command = [program, "-d", device, "-F", "-n", str(ITERATIONS), *options]
    command += ["-x", GID_INDEX] if device == "rxe0" else []
    command += [] if "atomic" in program else ["-s", str(size)]
    _, client = run_pair(command, daemon.env)
    # The figures that follow are "inf" when a loaded machine spoils perftest's clock calibration.
    assert re.search(rf"^ {size} +[1-9]\d* ", client, re.M), client


@pytest.mark.parametrize("measure", ["lat", "bw"])
@pytest.mark.parametrize("operation", ["send", "write", "read", "atomic"])
def test_perftest(daemon, device, operation, measure):
    run_perftest(daemon, device, f"ib_{operation}_{measure}")


@pytest.mark.parametrize("command", ["ib_send_bw -c UD -e", "ib_write_bw -c XRC -b -q 2 -l 20"])
def test_perftest_options(daemon, command):
    run_perftest(daemon, "soft0", *command.split())
