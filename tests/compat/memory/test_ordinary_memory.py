"""ibv_reg_mr that moves a program's own pages, through the drop-in and a daemon."""

import pytest

from harness import build_path, run

PROGRAM = "tests/compat/memory/ordinary-memory"


def run_privately(dropin, program):
    return [build_path("client/cli/verbsctl", dropin), "run", "--private", "--zero-copy", "--",
            build_path(PROGRAM, program)]


@pytest.mark.parametrize("dropin, program", [
    ("release", "release"),
    ("release", "asan"),
    ("asan", "asan"),
])
def test_transfers(cmocka, dropin, program):
    cmocka(run_privately(dropin, program))


@pytest.mark.vm
def test_transfers_on_rxe(cmocka, daemon):
    """There the kernel pins the pages, and lists mappings only as text."""
    cmocka([build_path("client/cli/verbsctl"), "run", "--", build_path(PROGRAM),
            "*", "thousands_*"],  # which takes a minute on an emulated processor
           env={**daemon.env, "VERBSD_TEST_DEVICE": "rxe0"})


def test_a_refusal_names_the_way_around():
    result = run([*run_privately("release", "release"), "bad_and_shared_memory_is_refused"])
    assert "shared anonymous memory" in result.stderr
    assert "map it with MAP_PRIVATE" in result.stderr
