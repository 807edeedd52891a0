"""The self-test passes where all is well, and fails at the step that is not."""

import contextlib
import os
import re
import select
import shutil
import socket
import struct
import threading

import pytest

from harness import Daemon, build_path, run, wait_until
from harness.clients import ALICE, OPEN_TO_ALL, tenant_section, tenant_socket
from harness.rpc import MAX_FRAME, Connection, frame, pb
from harness.verbs import PAGE, Endpoint

KINDS = {"context", "buffer", "pd", "mr", "mw", "channel", "cq", "xrcd", "ah", "srq", "qp",
         "cm_channel", "cm_id"}


def check_output(text, device):
    before, after = text.split("SIGKILL")
    lacking = {"xrcd"} if device == "rxe0" else set()
    assert KINDS - set(re.findall(r"-(\w+):\d+ ", before.replace("\u2500", "-"))) == lacking
    assert ("no XRCD" in before) == bool(lacking)
    victim, survivor = re.findall(r"(?m)^client:\d+", before)
    assert before.endswith(f"{victim} gets ")
    assert re.findall(r"(?m)^client:\d+", after) == [survivor]
    assert after.endswith("The self-test passed.\n")


def test_it_passes_and_leaves_nothing(daemon, device):
    check_output(daemon.ctl("selftest", "--device", device).stdout, device)
    status = daemon.status()
    assert (status["objects"], status["registered_bytes"]) == (0, 0)


def test_it_leaves_other_clients_alone():
    with (Daemon(tenant_section("web", "devices = soft0")) as daemon,
          Connection(path := tenant_socket(daemon, "web")) as other):
        made = Endpoint(other).create_one_of_each()
        check_output(daemon.ctl("selftest", "--socket", path).stdout, "soft0")
        assert len(other.listing("objects", client=other.id)) == len(made)


@pytest.mark.vm
def test_it_needs_no_privilege_and_no_pid_in_common():
    with Daemon(OPEN_TO_ALL) as daemon, Connection(daemon.socket) as root:
        assert Endpoint(root).pd
        # The checkout may be closed to other users.
        verbsctl = shutil.copy(build_path("client/cli/verbsctl"), daemon.folder)
        text = run(["unshare", "--pid", "--fork", "setpriv", f"--reuid={ALICE.uid}",
                    f"--regid={ALICE.gid}", "--clear-groups", verbsctl, "selftest"],
                   env=daemon.env).stdout
        assert sorted(re.findall(r"Testing (\w+)", text)) == ["rxe0", "soft0"]


def failed_step(daemon, *arguments):
    result = daemon.ctl("selftest", *arguments, check=False)
    assert result.returncode == 1 and "passed" not in result.stdout
    wait_until(lambda: daemon.status()["clients"] == 0, "its processes to go")
    (line,) = re.findall(r"FAILED (.*)", result.stdout)
    return line


@pytest.mark.parametrize("quota, step", [("qps = 1", "an RC QP"), ("srqs = 0", "every kind")])
def test_it_fails_on_a_refusal(quota, step):
    with Daemon(f"[quota]\n{quota}\n") as daemon:
        assert re.search(f"{step}: .*{quota.split()[0]}", failed_step(daemon, "--device", "soft0"))


def test_it_fails_on_a_missing_device(daemon):
    assert "absent0" in failed_step(daemon, "--device", "absent0")


def test_it_fails_when_there_is_nothing_to_test():
    with Daemon(tenant_section("web", "devices = absent0")) as daemon:
        result = daemon.ctl("selftest", "--socket", tenant_socket(daemon, "web"), check=False)
        assert result.returncode == 1 and "no usable device" in result.stderr


def test_it_leaves_out_a_device_without_the_tenants_pkey():
    with Daemon(tenant_section("web", "pkeys = 0x8001")) as daemon:
        path = tenant_socket(daemon, "web")
        result = daemon.ctl("selftest", "--socket", path, check=False)
        assert re.search("(?i)Leaving out soft0: .*p_?key", result.stdout)
        assert "Testing soft0" not in result.stdout
        assert "an RC QP" in failed_step(daemon, "--socket", path, "--device", "soft0")


def relay(client, path, tamper):
    """Passes requests on, changed by `tamper`, with their descriptors; and replies back."""
    with client, socket.socket(socket.AF_UNIX) as upstream, contextlib.suppress(ConnectionError):
        upstream.connect(str(path))
        while True:
            if upstream in select.select([client, upstream], [], [])[0]:
                if not (data := upstream.recv(MAX_FRAME)):
                    return
                client.sendall(data)
                continue
            header, descriptors, _, _ = socket.recv_fds(client, 4, 1)
            if not header:
                return
            request = pb.Request.FromString(
                client.recv(struct.unpack("<I", header)[0], socket.MSG_WAITALL))
            tamper(request)
            socket.send_fds(upstream, [frame(request)], descriptors)
            for descriptor in descriptors:
                os.close(descriptor)


@contextlib.contextmanager
def faulty_daemon(daemon, tamper):
    """Gives the socket of what looks like a daemon with a bug."""
    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0], daemon.socket, tamper],
                                 daemon=True).start()

    with socket.create_server(str(daemon.folder / "faulty"), family=socket.AF_UNIX) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("quarter, step", [(1, "send"), (2, "RDMA write"), (3, "RDMA read")])
def test_it_fails_when_bytes_land_in_the_wrong_place(daemon, quarter, step):
    def swap_pages(request):
        """Each step has its own quarter of the region to land in."""
        if request.HasField("reg_mr"):
            whole = request.reg_mr.extents.pop()
            pages = list(range(whole.offset, whole.offset + whole.length, PAGE))
            at = len(pages) * quarter // 4
            pages[at:at + 2] = pages[at + 1], pages[at]
            for offset in pages:
                request.reg_mr.extents.add(buffer=whole.buffer, offset=offset, length=PAGE)

    with faulty_daemon(daemon, swap_pages) as path:
        line = failed_step(daemon, "--socket", path, "--device", "soft0")
    assert line.startswith(step) and "should be" in line


def test_it_fails_when_the_daemon_does_not_list_the_objects(daemon):
    def skip_objects(request):
        if request.HasField("list_objects"):
            request.list_objects.cursor = 2**64 - 1

    with faulty_daemon(daemon, skip_objects) as path:
        assert "does not list" in failed_step(daemon, "--socket", path, "--device", "soft0")
