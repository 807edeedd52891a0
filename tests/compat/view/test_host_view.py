"""What a command sees in /dev, /sys and netlink, and which libraries it gets."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from compat_tools import OrdinaryUser, background, verbsctl_run
from harness import Daemon, build_path, run, wait_until

LIST_DEVICES = ["ls", "/sys/class/infiniband"]
# Mounts over the kernel's folder, as a container's sysfs lacks it.
WITHOUT_SYSFS = ["unshare", "--mount", "sh", "-c",
                 'mount -t tmpfs none /sys/class/infiniband && exec "$@"', "sh"]


def inside(daemon, *command, prefix=(), **env):
    return run([*prefix, *verbsctl_run(), *command], env=daemon.env | env).stdout


def files_of(device, runner):
    """The readable files of a device's folder, by their names below it."""
    script = f"cd /sys/class/infiniband/{device} && grep -rs . node_* sys_* fw_ver ports; true"
    return dict(line.split(":", 1) for line in runner("sh", "-c", script).splitlines())


def test_path_calls(daemon, cmocka):
    cmocka([*verbsctl_run(), build_path("tests/compat/view/path-calls", "release")], env=daemon.env)


def test_sysfs_agrees_with_the_verbs(daemon):
    files = files_of("soft0", lambda *command: inside(daemon, *command))
    info = inside(daemon, "ibv_devinfo", "-v", "-d", "soft0")
    said = dict(re.findall(r"^\s*(\S[^:\n]*):\s+(.*)", info, re.MULTILINE))
    for name in "node_guid", "sys_image_guid", "fw_ver":
        assert files[name] == said[name]
    port = {name.removeprefix("ports/1/"): text for name, text in files.items()}
    assert (port["state"], said["state"]) == ("4: ACTIVE", "PORT_ACTIVE (4)")
    assert (port["phys_state"], said["phys_state"]) == ("5: LinkUp", "LINK_UP (5)")
    assert (port["rate"], said["active_speed"]) == ("100 Gb/sec (4X EDR)", "25.0 Gbps (32)")
    assert port["link_layer"] == said["link_layer"]
    assert int(port["lid"], 16) == int(said["port_lid"])
    assert port["pkeys/0"] == "0xffff"
    empty = ":".join(["0000"] * 8)
    for index in range(int(said["gid_tbl_len"])):
        gid = said.get(f"GID[{index:3}]")
        assert port[f"gids/{index}"] == (gid or empty)
        assert port.get(f"gid_attrs/types/{index}") == (gid and "IB/RoCE v1")


def test_each_device_has_a_node_and_a_verbs_folder(daemon, device):
    program = """
import ctypes, os, stat
verbs = ctypes.CDLL("libibverbs.so.1")
class Device(ctypes.Structure):
    _fields_ = [("start", ctypes.c_char * 24), ("name", ctypes.c_char * 64),
                ("dev_name", ctypes.c_char * 64), ("dev_path", ctypes.c_char * 256)]
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.POINTER(Device))
count = ctypes.c_int()
for entry in verbs.ibv_get_device_list(ctypes.byref(count))[:count.value]:
    device = entry.contents
    with open(b"/dev/infiniband/" + device.dev_name, "r+b", buffering=0) as node:
        assert stat.S_ISCHR(os.fstat(node.fileno()).st_mode)
    assert open(device.dev_path + b"/ibdev", "rb").read() == device.name + b"\\n"
    print(device.name.decode())
"""
    names = inside(daemon, sys.executable, "-c", program).split()
    assert device in names
    assert sorted(names) == inside(daemon, *LIST_DEVICES).split()


def test_rdma_shows_links_and_devices(daemon):
    listed = json.loads(daemon.ctl("devices", "--json").stdout)["devices"]
    (soft,) = [entry for entry in listed if entry["name"] == "soft0"]
    (link,) = json.loads(inside(daemon, "rdma", "link", "show", "soft0/1", "-j"))
    assert link in json.loads(inside(daemon, "rdma", "link", "show", "-j"))
    assert (link["ifname"], link["port"], link["lid"]) == ("soft0", 1, soft["ports"][0]["lid"])
    assert (link["state"], link["physical_state"]) == ("ACTIVE", "LINK_UP")
    assert link["subnet_prefix"] == "fe80:0000:0000:0000"
    assert re.search(f"soft0: node_type ca .* node_guid {soft['guid']}",
                     inside(daemon, "rdma", "dev"))
    result = run([*verbsctl_run(), "rdma", "resource"], env=daemon.env, check=False)
    assert "Operation not supported" in result.stderr


def test_a_device_that_is_not_offered_is_not_shown():
    with Daemon("[tenant none]\nsocket = {folder}/none.sock\ndevices = absent0\n") as daemon:
        assert inside(daemon, *LIST_DEVICES, VERBSD_SOCKET=str(daemon.folder / "none.sock")) == ""


@pytest.mark.vm
@pytest.mark.parametrize("prefix", [[], WITHOUT_SYSFS], ids=["linked", "written"])
def test_a_host_device_looks_as_the_kernel_shows_it(daemon, prefix):
    seen = files_of("rxe0", lambda *command: inside(daemon, *command, prefix=prefix))
    real = files_of("rxe0", lambda *command: run(command).stdout)
    assert seen["ports/1/gid_attrs/ndevs/1"] == "rdma0"
    wanted = [name for name in real if not re.search("counters|/cm_|node_desc", name)]
    assert {name: seen.get(name) for name in wanted} == {name: real[name] for name in wanted}
    link = ["rdma", "-j", "link", "show", "rxe0/1"]
    assert json.loads(inside(daemon, *link, prefix=prefix)) == json.loads(run(link).stdout)


@pytest.mark.vm
def test_the_kernel_answers_on_netlink_if_it_knows_every_device():
    with Daemon(soft="off") as daemon:
        assert "rxe0" in inside(daemon, "rdma", "resource")


def test_the_view_goes_when_verbsctl_is_killed(daemon):
    command = [*verbsctl_run(), "sh", "-c", 'echo "$VERBSD_HOST_VIEW"; exec sleep 120']
    with background(command, env=daemon.env) as verbsctl:
        view = Path(wait_until(verbsctl.output, "the command").strip())
        assert (view / "sys/class/infiniband/soft0").is_dir()
        verbsctl.kill()
        wait_until(lambda: not view.parent.exists(), "the folder to go")


def test_a_command_runs_without_a_folder_for_the_view(daemon):
    result = run([*verbsctl_run(), "ibv_devinfo"], env=daemon.env | {"TMPDIR": "/nonexistent"})
    assert "soft0" in result.stdout
    assert "/nonexistent" in result.stderr


def test_a_run_inside_a_run():
    command = [*verbsctl_run("--private"), *verbsctl_run("--private"), *LIST_DEVICES]
    assert run(command).stdout == "soft0\n"


def test_a_folder_with_a_space_in_its_name():
    with OrdinaryUser() as user:
        for part in "client", "daemon":
            shutil.copytree(user.folder / part, user.folder / "my build" / part, symlinks=True)
        result = user.run(["my build/client/cli/verbsctl", "run", "--private", *LIST_DEVICES])
    assert result.stdout == "soft0\n"
    assert "preload" not in result.stderr


SHOW_PRELOAD = "echo $LD_PRELOAD; ls /sys/class/infiniband"


@pytest.mark.parametrize("command", [
    ["env", "LD_PRELOAD=libm.so.6", "sh", "-c", SHOW_PRELOAD],
    ["sh", "-c", f"LD_PRELOAD=libm.so.6 sh -c '{SHOW_PRELOAD}'"],
    [sys.executable, "-c", "import os; os.environ['LD_PRELOAD'] = 'libm.so.6';"
     f"os.execv('/bin/sh', ['sh', '-c', '{SHOW_PRELOAD}'])"],
    [sys.executable, "-c", f"import os; os.posix_spawnp('sh', ['sh', '-c', '{SHOW_PRELOAD}'],"
     "{**os.environ, 'LD_PRELOAD': 'libm.so.6'}); os.wait()"],
], ids=["execvp", "execve", "execv", "posix_spawnp"])
def test_a_child_that_is_given_another_preload_keeps_the_view(daemon, command):
    preload, *devices = inside(daemon, *command).split()
    assert preload.startswith("libm.so.6:")
    assert "soft0" in devices


def test_the_users_preload_comes_first_and_an_empty_one_is_respected(daemon):
    show = ["printenv", "LD_PRELOAD"]
    assert inside(daemon, *show, LD_PRELOAD="libm.so.6").startswith("libm.so.6:/")
    assert inside(daemon, "env", "LD_PRELOAD=", *show) == "\n"


def compile_c(output, source, *options):
    run(["gcc", "-x", "c", "-", "-x", "none", "-o", output, *options], input=source)
    return output


LEAKS_AND_LOOKS = """
#include <stdlib.h>
#include <unistd.h>
int main(void) { return !malloc(1) || access("/sys/class/infiniband/soft0", R_OK); }
"""


@pytest.mark.parametrize("own_defaults, prefix", [
    ("", []),
    ("", ["env", "ASAN_OPTIONS=detect_leaks=0"]),
    ('const char *__asan_default_options(void) { return ""; }', []),
], ids=["plain", "options replaced", "own defaults"])
def test_a_program_with_address_sanitizer_starts(daemon, tmp_path, own_defaults, prefix):
    program = compile_c(tmp_path / "a", LEAKS_AND_LOOKS + own_defaults, "-fsanitize=address")
    inside(daemon, *prefix, program, ASAN_OPTIONS="detect_leaks=0")


def test_address_sanitizer_still_finds_faults(daemon, tmp_path):
    program = compile_c(tmp_path / "a", LEAKS_AND_LOOKS, "-fsanitize=address")
    with pytest.raises(AssertionError, match="detected memory leaks"):
        inside(daemon, program)


ASKS_BOTH = """
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
int ask(void) { return !ibv_get_device_list(NULL) + 2 * !rdma_create_event_channel(); }
"""
LOADS = """
#include <dlfcn.h>
#include <stddef.h>
int main(int argc, char **argv)
{
    int (*ask)(void) = dlsym(dlopen(argv[1], RTLD_NOW), "ask");
    return ask();
}
"""
LOADS_UNVERSIONED = """
#include <dlfcn.h>
#include <stddef.h>
static int fails(const char *library, const char *name)
{
    void *(*call)(void *) = dlsym(dlopen(library, RTLD_NOW), name);
    return !call(NULL);
}
int main(void)
{
    return fails("libibverbs.so", "ibv_get_device_list") +
           2 * fails("librdmacm.so", "rdma_create_event_channel");
}
"""


@pytest.mark.parametrize("way", ["linked", "module", "unversioned"])
def test_an_rpath_does_not_lead_past_the_dropin(daemon, tmp_path, way):
    for name, call, version in [("ibverbs", "ibv_get_device_list", "IBVERBS_1.1"),
                                ("rdmacm", "rdma_create_event_channel", "RDMACM_1.0")]:
        (tmp_path / "map").write_text(f"{version} {{ {call}; }};")
        other = compile_c(tmp_path / f"lib{name}.so.1", f"void *{call}(void) {{ return 0; }}",
                          "-shared", "-fPIC", f"-Wl,-soname,lib{name}.so.1",
                          f"-Wl,--version-script,{tmp_path}/map")
        os.symlink(other, tmp_path / f"lib{name}.so")
    rpath = [f"-Wl,--disable-new-dtags,-rpath,{tmp_path}"]
    linked = [*rpath, f"-L{tmp_path}", "-libverbs", "-lrdmacm"]
    if way == "linked":
        command = [compile_c(tmp_path / "a", ASKS_BOTH + "int main() { return ask(); }", *linked)]
    elif way == "module":
        command = [compile_c(tmp_path / "a", LOADS),
                   compile_c(tmp_path / "module.so", ASKS_BOTH, "-shared", "-fPIC", *linked)]
    else:
        command = [compile_c(tmp_path / "a", LOADS_UNVERSIONED, *rpath)]
    unprotected = [*verbsctl_run(), "env", "-u", "LD_PRELOAD", *command]
    assert run(unprotected, env=daemon.env, check=False).returncode == 3
    inside(daemon, *command)
