"""The drop-in librdmacm's symbols and interfaces."""

import ctypes
import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from compat_tools import background, verbsctl_run
from harness import Daemon, build_path, run, wait_until

PRELUDE = """
from ctypes import *
cm = CDLL("librdmacm.so", use_errno=True)
def attempt(name, *arguments):
    print(get_errno() if cm[name](*arguments) else 0, flush=True)
def create_id():
    made = c_void_p()
    attempt("rdma_create_id", None, byref(made), None, 0x106)
    return made
"""


def python_on_dropin(program):
    return [*verbsctl_run(), sys.executable, "-c", PRELUDE + program]


@pytest.fixture(scope="module")
def libraries():
    """The system's and ours."""
    folder = run(["pkg-config", "--variable=libdir", "librdmacm"]).stdout.strip()
    return (Path(folder) / "librdmacm.so.1",
            build_path("client/compat/rdmacm/librdmacm.so.1", "release"))


def test_it_exports_what_the_system_does(libraries):
    listings = (run(["nm", "--dynamic", "--defined-only", path]).stdout for path in libraries)
    theirs, ours = (re.findall(r" (\w \S+)$", listing, re.M) for listing in listings)
    assert "T rpoll@@RDMACM_1.0" in ours
    newer = {f"T {name}@@RDMACM_1.4"
             for name in ("rdma_query_addrinfo", "rdma_resolve_addrinfo", "rdma_write_cm_event")}
    newer |= {f"T repoll_{name}@@RDMACM_1.5" for name in ("create", "ctl", "wait")}
    assert set(ours) == {*theirs, *newer, "A RDMACM_1.4", "A RDMACM_1.5"}


def test_event_names_are_the_systems(daemon, libraries):
    names = "[cm.rdma_event_str(event) for event in (*range(-1, 16), 99)]"
    program = f"cm.rdma_event_str.restype = c_char_p\nprint({names})"
    theirs = ctypes.CDLL(str(libraries[0])).rdma_event_str
    theirs.restype = ctypes.c_char_p
    output = run(python_on_dropin(program), env=daemon.env).stdout
    assert output == f"{[theirs(event) for event in (*range(-1, 16), 99)]}\n"


@pytest.mark.parametrize("name", ["interfaces", "newer"])
def test_interfaces(cmocka, daemon, device, name):
    address = {"soft0": "127.0.0.1", "rxe0": "192.0.2.1"}[device]
    program = build_path(f"tests/compat/rdmacm/{name}")
    cmocka([build_path("client/cli/verbsctl"), "run", "--", program],
           env={**daemon.env, "VERBSD_TEST_ADDRESS": address})
    wait_until(lambda: daemon.status()["objects"] == 0, "the objects to go")


def test_what_is_not_offered_says_so_once(daemon):
    program = """
for name in ("rsocket", "rsend", "rdma_join_multicast", "rdma_join_multicast"):
    attempt(name, 0, 0, 0, 0)
"""
    result = run(python_on_dropin(program), env=daemon.env)
    assert result.stdout.split() == [str(errno.EOPNOTSUPP)] * 4
    assert (result.stderr.count("rsockets"), result.stderr.count("multicast")) == (1, 1)


def test_an_rsocket_program_loads_and_is_told(daemon):
    result = run([*verbsctl_run(), "rstream"], env=daemon.env, check=False)
    assert result.returncode != 0
    assert "does not offer rsockets" in result.stderr
    assert os.strerror(errno.EOPNOTSUPP) in result.stderr


def test_a_quota_is_named():
    with Daemon("[quota]\ncm_ids = 1\n") as daemon:
        result = run(python_on_dropin("create_id(), create_id()"), env=daemon.env)
    assert result.stdout.split() == ["0", str(errno.ENOMEM)]
    assert "cm_ids" in result.stderr


def test_a_program_outlives_the_daemon(daemon):
    program = """
old = create_id()
attempt("rdma_listen", old, 0)
attempt("rdma_get_request", old, byref(c_void_p()))
create_id()
input()
attempt("rdma_listen", create_id(), 0)
attempt("rdma_destroy_id", old)
"""
    with background(python_on_dropin(program), env=daemon.env, stdin=subprocess.PIPE) as process:
        def results():
            return [int(number) for number in re.findall(r"^\d+$", process.output(), re.M)]

        wait_until(lambda: len(results()) == 2, "the listener")
        daemon.stop()
        wait_until(lambda: len(results()) == 4, "the wait to end")
        daemon.start()
        process.communicate(b"\n", timeout=30)
        assert results() == [0, 0, errno.EIO, errno.ENODEV, 0, 0, 0]
