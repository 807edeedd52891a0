"""ibv_reg_mr by address, through the drop-in and a daemon."""

from pathlib import Path

import pytest

from compat_tools import OrdinaryUser, verbsctl_run
from harness import Daemon, build_path, run

PROGRAM = "tests/compat/memory/any-memory"


def test_as_an_ordinary_user(cmocka):
    with OrdinaryUser() as user:
        cmocka([*user.prefix, user.verbsctl, "run", "--private", "--", user.copy(PROGRAM)],
               env=user.env, cwd=user.folder)


@pytest.mark.parametrize("variant", ["asan", "tsan"])
def test_with_a_daemon_that_copies_on_workers(cmocka, variant):
    with Daemon(variant=variant) as daemon:
        cmocka([*verbsctl_run(), build_path(PROGRAM, "release"), "*", "private_*"],
               env=daemon.env)


def test_the_cases_of_moved_pages_pass_too(cmocka):
    """But for those that expect a refusal, or the old pages of an address that is used again."""
    for pattern in "every_*", "constant_*", "region_*", "parent_*", "another_*", "thousands_*":
        cmocka([*verbsctl_run("--private"),
                build_path("tests/compat/memory/ordinary-memory", "release"), pattern])


def test_explain_tells_of_what_was_unmapped():
    result = run([*verbsctl_run("--private", "--explain"), build_path(PROGRAM, "release"),
                  "unmapped_*"])
    assert "a write of 65536 bytes" in result.stderr
    assert "no longer mapped; it succeeded, and that part was dropped" in result.stderr
    assert "no longer mapped; it succeeded, and got zeros" in result.stderr


@pytest.mark.parametrize("case", ["other_threads_*", "shared_*", "implicit_*", "registering_*"])
def test_valgrind_finds_nothing(case):
    result = run([*verbsctl_run("--private"), "valgrind", "--quiet", "--error-exitcode=9",
                  build_path(PROGRAM, "release"), case], timeout=120)
    assert "PASSED" in result.stderr and "==" not in result.stderr.replace("[==========]", "")


@pytest.fixture
def huge_pages():
    pool = Path("/proc/sys/vm/nr_hugepages")
    pool.write_text("4")
    yield
    pool.write_text("0")


@pytest.mark.vm
@pytest.mark.parametrize("name", ["soft0", "rxe0"])
def test_files_in_memory(cmocka, huge_pages, daemon, name):
    cmocka([*verbsctl_run(), build_path("tests/compat/memory/pinned-files")],
           env={**daemon.env, "VERBSD_TEST_DEVICE": name})


@pytest.mark.vm
def test_on_an_older_kernel_with_yama(cmocka):
    """There mappings are listed only as text, and a daemon needs leave to trace a process."""
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    before = scope.read_text()
    scope.write_text("1")
    try:
        with OrdinaryUser() as user:
            cmocka([*user.prefix, user.verbsctl, "run", "--private", "--", user.copy(PROGRAM)],
                   env=user.env, cwd=user.folder)
    finally:
        scope.write_text(before)
