"""The drop-in beside the system's libibverbs: symbols, loading, and the constants' text."""

import ctypes
import errno
import re
import sys
from pathlib import Path

import pytest
from compat_tools import verbsctl_run
from harness import build_path, run


@pytest.fixture(scope="module")
def system():
    folder = run(["pkg-config", "--variable=libdir", "libibverbs"]).stdout.strip()
    return Path(folder) / "libibverbs.so.1"


@pytest.fixture(scope="module")
def dropin():
    return build_path("client/compat/ibverbs/libibverbs.so.1", "release")


def exports(library):
    """{"name@@version": nm's letter}"""
    listing = run(["nm", "--dynamic", "--defined-only", library]).stdout
    return {name: kind for kind, name in re.findall(r" (\w) (\S+@\S+)$", listing, re.M)}


def python_on_dropin(daemon, program):
    return run([*verbsctl_run(), sys.executable, "-c", program], env=daemon.env).stdout


def test_it_exports_what_the_system_does_and_its_private_calls(system, dropin):
    ours = {name for name in exports(dropin) if not name.endswith("@@VERBSD_PRIVATE")}
    assert ours == set(exports(system))
    assert "verbsd_compat_connection@@VERBSD_PRIVATE" in exports(dropin)


def test_only_these_public_functions_are_stubs(dropin):
    stubs = {name.split("@")[0] for name, kind in exports(dropin).items()
             if kind == "W" and re.search(r"@@IBVERBS_1\.(\d|1[0-4])$", name)}
    assert stubs == {
        "ibv_import_device", "ibv_import_dm", "ibv_import_mr", "ibv_import_pd", "ibv_unimport_dm",
        "ibv_unimport_mr", "ibv_unimport_pd", "ibv_query_ece", "ibv_set_ece", "ibv_reg_dmabuf_mr",
        "ibv_resolve_eth_l2_from_gid"}


def test_stubs_fail_in_their_own_convention(dropin):
    library = ctypes.CDLL(str(dropin), use_errno=True)
    for name in ("ibv_import_device", "ibv_import_pd", "ibv_reg_dmabuf_mr"):
        ctypes.set_errno(0)
        library[name].restype = ctypes.c_void_p
        assert not library[name](0)
        assert ctypes.get_errno() == errno.EOPNOTSUPP
    assert library.ibv_query_ece(0, 0) == errno.EOPNOTSUPP
    assert library.ibv_cmd_alloc_pd(0, 0) == errno.EOPNOTSUPP


def test_names_and_rates_are_the_systems(system, dropin):
    theirs, ours = ctypes.CDLL(str(system)), ctypes.CDLL(str(dropin))
    speeds = [theirs.ibv_rate_to_mbps(rate) for rate in range(25)]
    cases = {f"ibv_{name}_str": range(-1, 24)
             for name in ("node_type", "port_state", "event_type", "wc_status")}
    cases |= {"ibv_rate_to_mult": range(-1, 25), "ibv_rate_to_mbps": range(-1, 25),
              "mult_to_ibv_rate": range(-1, 500), "mbps_to_ibv_rate": [0, 1, *speeds]}
    for name, values in cases.items():
        functions = theirs[name], ours[name]
        for function in functions:
            function.restype = ctypes.c_char_p if name.endswith("_str") else ctypes.c_int
        assert list(map(functions[1], values)) == list(map(functions[0], values)), name


@pytest.mark.parametrize("name", ["libibverbs.so", "libibverbs.so.1"])
def test_dlopen_and_dlvsym_reach_it_even_after_dlclose(daemon, name):
    output = python_on_dropin(daemon, f"""
from ctypes import *
libc = CDLL(None)
libc.dlopen.restype = libc.dlvsym.restype = c_void_p
for _ in range(2):
    library = c_void_p(libc.dlopen(b"{name}", 2))
    def call(name, result, argument):
        return CFUNCTYPE(result, c_void_p)(libc.dlvsym(library, name, b"IBVERBS_1.1"))(argument)
    device = call(b"ibv_get_device_list", POINTER(c_void_p), None)[0]
    context = call(b"ibv_open_device", c_void_p, device)
    print(call(b"ibv_get_device_name", c_char_p, device), call(b"ibv_close_device", c_int, context))
    libc.dlclose(library)
""")
    assert output == "b'soft0' 0\n" * 2


def test_vendor_libraries_load_and_disown_its_devices(daemon, system):
    output = python_on_dropin(daemon, f"""
from ctypes import *
cm, efa, mlx5 = (CDLL("{system.parent}/lib%s.so.1" % name) for name in ("rdmacm", "efa", "mlx5"))
verbs = CDLL("libibverbs.so.1")
verbs.ibv_get_device_list.restype = POINTER(c_void_p)
verbs.ibv_open_device.restype = c_void_p
mlx5.mlx5dv_is_supported.restype = c_bool
device = c_void_p(verbs.ibv_get_device_list(None)[0])
context = c_void_p(verbs.ibv_open_device(device))
print(mlx5.mlx5dv_is_supported(device), efa.efadv_query_device(context, (c_char * 64)(), 64))
print("{system}" in open("/proc/self/maps").read())
""")
    assert output == f"False {errno.EOPNOTSUPP}\nFalse\n"
