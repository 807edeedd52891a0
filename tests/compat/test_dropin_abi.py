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


def test_it_exports_what_the_system_does(system, dropin):
    ours = exports(dropin)
    for name in exports(system):
        # Only the newest private node is the default one.
        assert name in ours or ("PRIVATE" in name and name.replace("@@", "@") in ours)
    assert "verbsd_compat_connection@@VERBSD_PRIVATE" in ours
    assert not [name for name in ours if re.match("stub_|superseded_|object_", name)]


def test_only_these_public_functions_are_stubs(dropin):
    stubs = {name.split("@")[0] for name, kind in exports(dropin).items()
             if kind == "W" and "@@IBVERBS_1." in name and "_comp_cntr" not in name}
    assert stubs == {
        "ibv_import_device", "ibv_import_dm", "ibv_import_mr", "ibv_import_pd", "ibv_unimport_dm",
        "ibv_unimport_mr", "ibv_unimport_pd", "ibv_query_ece", "ibv_set_ece", "ibv_reg_dmabuf_mr",
        "ibv_resolve_eth_l2_from_gid", "ibv_alloc_dmah", "ibv_dealloc_dmah",
        "ibv_dm_export_dmabuf_fd", "ibv_query_port_speed"}


def build_stand_in(folder, soname, nodes):
    """A library to link against, with the {node: [symbol]} of some release."""
    source, script = folder / "stand-in.c", folder / "stand-in.map"
    source.write_text("".join(f"void {name}(void) {{}}\n" for name in sum(nodes.values(), [])))
    script.write_text("".join(f"{node} {{ {'; '.join(names)}; }};\n"
                              for node, names in nodes.items()))
    run(["cc", "-shared", "-fPIC", source, f"-Wl,-soname,{soname},--version-script,{script}",
         "-o", folder / soname])
    return folder / soname


@pytest.mark.parametrize("private", [34, 57, 59, 64, 65])
def test_a_program_of_another_release_loads(daemon, tmp_path, private):
    verbs = {
        "IBVERBS_1.15": ["ibv_reg_mr_ex"],
        "IBVERBS_1.16": ["ibv_query_port_speed"],
        "IBVERBS_1.17": ["ibv_alloc_buf"],
        "IBVERBS_1.18": ["ibv_create_comp_cntr"],
        f"IBVERBS_PRIVATE_{private}": [f"verbs_register_driver_{private}", "ibv_cmd_alloc_pd",
                                       "ibv_query_gid_type", "ibv_wr_opcode_str"],
    }
    cm = {"RDMACM_1.4": ["rdma_write_cm_event"], "RDMACM_1.5": ["repoll_wait"]}
    names = sum((verbs | cm).values(), [])
    (tmp_path / "program.c").write_text(f"""
#include <stdio.h>
extern const char {", ".join(f"*{name}(int)" for name in names)};
const char *(*imports[])(int) = {{{", ".join(names)}}};
int main(void)
{{
    verbs_register_driver_{private}(0);
    return puts(ibv_wr_opcode_str(14)) < 0;
}}
""")
    run(["cc", tmp_path / "program.c", build_stand_in(tmp_path, "libibverbs.so.1", verbs),
         build_stand_in(tmp_path, "librdmacm.so.1", cm), "-o", tmp_path / "program"])
    assert run([*verbsctl_run(), tmp_path / "program"], env=daemon.env).stdout == "flush\n"


def test_stubs_fail_in_their_own_convention(dropin):
    library = ctypes.CDLL(str(dropin), use_errno=True)
    for name in ("ibv_import_device", "ibv_import_pd", "ibv_reg_dmabuf_mr", "ibv_alloc_dmah",
                 "ibv_create_comp_cntr"):
        ctypes.set_errno(0)
        library[name].restype = ctypes.c_void_p
        assert not library[name](0)
        assert ctypes.get_errno() == errno.EOPNOTSUPP
    assert library.ibv_query_ece(0, 0) == errno.EOPNOTSUPP
    assert library.ibv_cmd_alloc_pd(0, 0) == errno.EOPNOTSUPP
    assert library.ibv_dealloc_dmah(0) == errno.EOPNOTSUPP
    assert library.ibv_dm_export_dmabuf_fd(0) == -1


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
        if name == "ibv_event_type_str":
            # IBV_EVENT_DEVICE_SPEED_CHANGE, which the system's release may not know.
            assert functions[1](20) == b"Device link speed change"
            values = [value for value in values if value != 20]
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


@pytest.mark.parametrize("real, shown", [(0x02c9, 0xffffff), (0x1d0f, 0xffffff), (0x8086, 0x8086)])
def test_a_vendor_with_calls_of_its_own_is_not_shown(daemon, tmp_path, real, shown):
    (tmp_path / "card.c").write_text(f"""
#include <infiniband/verbs.h>
int verbsd_query_device_ex(void *verbsd, struct {{ uint64_t id; int fd; }} context,
                           struct ibv_device_attr_ex *attr, size_t size)
{{
    *attr = (struct ibv_device_attr_ex){{{{.vendor_id = {real}, .vendor_part_id = 4119}}}};
    return 0;
}}
""")
    run(["cc", "-shared", "-fPIC", tmp_path / "card.c", "-o", tmp_path / "card.so"])
    program = """
from pyverbs.device import Context
context = Context(name="soft0")
for attr in context.query_device(), context.query_device_ex().orig_attr:
    print(attr.vendor_id, attr.vendor_part_id)
"""
    output = run([*verbsctl_run(), sys.executable, "-c", program],
                 env={**daemon.env, "LD_PRELOAD": str(tmp_path / "card.so")}).stdout
    assert output == f"{shown} 4119\n" * 2
