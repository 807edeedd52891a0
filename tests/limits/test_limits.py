"""docs/limits.md agrees with the source, and a limit refuses with its figure, in little memory."""

import contextlib
import errno
import functools
import os
import re
import struct

import pytest

from harness import ROOT, Daemon, build_path, run
from harness.clients import await_alone
from harness.load import memory_kib
from harness.rpc import Connection, EventSocket, refused
from harness.verbs import PAGE, Endpoint, Opcode, QpType, WcStatus, share_sparse

# Half of this is the workers' stacks, which are never touched.
MEMORY_CAP = ["prlimit", f"--data={512 << 20}", f"--stack={8 << 20}"]
UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40, "s": 10**9}
LARGEST = (1 << 32) - 1


def read_table():
    rows = re.findall(r"^\|.*?\| ([\d,]+) ?(\w*) \|.*\| (`.*`) \|$",
                      (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    return {name: int(number.replace(",", "")) * UNITS[unit]
            for number, unit, names in rows for name in re.findall("`(.*?)`", names)}


LIMITS = read_table()


@functools.cache
def definitions():
    """Each macro's text, by NAME and by FILE:NAME."""
    found = {}
    for folder in "util", "proto", "daemon", "client":
        for path in (ROOT / folder).rglob("*.[ch]"):
            for name, text in re.findall(r"^#define (\w+) ([^/\n]+)", path.read_text(), re.M):
                found[name] = found[f"{path.relative_to(ROOT)}:{name}"] = text
    return found


def value_of(name):
    text = re.sub(r"UINT64_C|(?<=[\da-f])UL?\b", "", definitions()[name])
    return eval(re.sub(r"\b[A-Z][A-Z_]+\b", lambda inner: str(value_of(inner[0])), text))


def test_the_table_has_the_figures_of_the_source():
    assert len(LIMITS) > 60
    assert LIMITS == {name: value_of(name) for name in LIMITS}


@pytest.fixture(scope="module")
def capped():
    with Daemon(variant="release", wrapper=MEMORY_CAP) as running:
        yield running
        assert memory_kib(running, "VmHWM") < 64 << 10


@pytest.fixture
def end(capped):
    with Connection(capped.socket) as connection:
        await_alone(connection)
        yield Endpoint(connection)


def queue_with(field):
    return lambda end, size: end.create_qp(cap={field: size})


def srq_with(field):
    return lambda end, size: end.connection.create_srq(pd=end.pd, attr={"max_wr": 1, field: size})


def plain_cq(end, size):
    end.connection.create_cq(context=end.context, cqe=size)


def resized_cq(end, size):
    end.connection.resize_cq(cq=end.cq, cqe=size)


def responder_with_depth(end, size):
    end.qp = end.create_qp()
    end.to_init()
    end.to_rtr(0, max_dest_rd_atomic=size)


def ring_cq(end, cqe=1, entries=1, stride=64):
    end.connection.create_cq(context=end.context, cqe=cqe,
                             ring={"buffer": end.rings, "entries": entries, "stride": stride})


@pytest.mark.parametrize("name, attempt", [
    ("SOFT_MAX_WR", queue_with("max_send_wr")),
    ("SOFT_MAX_WR", queue_with("max_recv_wr")),
    ("SOFT_MAX_WR", srq_with("max_wr")),
    ("RING_MAX_SGE", queue_with("max_send_sge")),
    ("RING_MAX_SGE", queue_with("max_recv_sge")),
    ("RING_MAX_SGE", srq_with("max_sge")),
    ("RING_MAX_INLINE", queue_with("max_inline_data")),
    ("MAX_PRIVATE_RING_ENTRIES", plain_cq),
    ("MAX_PRIVATE_RING_ENTRIES", resized_cq),
    ("SOFT_MAX_RD_ATOMIC", responder_with_depth),
])
def test_a_size_is_accepted_up_to_its_limit(end, name, attempt):
    attempt(end, LIMITS[name])
    with refused(errno.EINVAL, LIMITS[name]):
        attempt(end, LIMITS[name] + 1)


@pytest.mark.parametrize("name, attempt", [
    ("RING_MAX_WORK_DEPTH", queue_with("max_send_wr")),
    ("RING_MAX_WORK_DEPTH", srq_with("max_wr")),
    ("RING_MAX_SGE", queue_with("max_recv_sge")),
    ("RING_MAX_INLINE", queue_with("max_inline_data")),
    ("RING_MAX_CQ_DEPTH", plain_cq),
    ("RING_MAX_CQ_DEPTH", resized_cq),
])
def test_the_largest_number_is_refused_before_anything_is_allocated(end, name, attempt):
    with refused(errno.EINVAL, LIMITS[name]):
        attempt(end, LARGEST)


def test_the_shape_of_a_ring(end):
    end.rings = share_sparse(end.connection, 1 << 40)
    with open(os.eventfd(0), "rb") as doorbell:
        end.connection.attach_wake_page(fd=doorbell.fileno(), **end.buffer.extent())
    deepest, widest = LIMITS["RING_MAX_CQ_DEPTH"], LIMITS["RING_MAX_STRIDE"]
    ring_cq(end, stride=widest)
    ring_cq(end, cqe=LIMITS["SOFT_MAX_CQE"], entries=deepest)
    with refused(errno.EINVAL, widest):
        ring_cq(end, stride=widest + 16)
    with refused(errno.EINVAL, deepest):
        ring_cq(end, entries=2 * deepest)
    with refused(errno.EINVAL, LIMITS["SOFT_MAX_CQE"]):
        ring_cq(end, cqe=deepest, entries=deepest)
    with refused(errno.EDQUOT, "'queue_bytes'"):
        ring_cq(end, entries=deepest, stride=widest)


def join(end, qp, group):
    end.connection.attach_mcast(qp=qp, gid=b"\xff\x12" + group.to_bytes(14, "big"), lid=0xc001)


def test_the_groups_of_a_qp(end):
    qp, limit = end.create_qp(qp_type=QpType.UD).handle, LIMITS["MAX_GROUPS_PER_QP"]
    for group in range(limit):
        join(end, qp, group)
    with refused(errno.ENOMEM, limit, "groups"):
        join(end, qp, limit)


def test_the_qps_of_a_group(end):
    limit = LIMITS["SOFT_MAX_GROUP_MEMBERS"]
    for _ in range(limit):
        join(end, end.create_qp(qp_type=QpType.UD).handle, 0)
    with refused(errno.ENOMEM, limit, "group"):
        join(end, end.create_qp(qp_type=QpType.UD).handle, 0)


def test_the_watches_of_a_user(capped, end):
    limit = LIMITS["MAX_WATCHES_PER_ACCOUNT"]
    with contextlib.ExitStack() as stack:
        for _ in range(limit):
            stack.enter_context(Connection(capped.socket)).watch(fd=EventSocket())
        with refused(errno.EDQUOT, limit, "watches"):
            end.connection.watch(fd=EventSocket())


def assert_too_long(end, limit):
    failed = end.completion()
    assert failed.status == WcStatus.LOC_LEN_ERR
    assert str(limit) in end.connection.explain(cq=end.cq, status=failed.status,
                                                qp_num=failed.qp_num)


def test_the_length_of_a_message(end):
    limit = LIMITS["SOFT_MAX_MESSAGE"]
    end.mr = end.register({"buffer": share_sparse(end.connection, 1 << 40), "offset": 0,
                           "length": limit})
    end.connect(Endpoint(end.connection))
    end.post_send(Opcode.RDMA_WRITE, end.sge(0, limit), end.sge(0, 1))
    assert_too_long(end, limit)


def test_the_length_of_a_datagram(end):
    limit = LIMITS["SOFT_MTU_BYTES"]
    end.qp = end.create_qp(qp_type=QpType.UD)
    end.bring_up_ud()
    end.post_send(Opcode.SEND, end.sge(0, limit + 1),
                  ah=end.connection.create_ah(pd=end.pd, attr=end.path()).handle)
    assert_too_long(end, limit)


def test_a_frame_is_refused_by_its_header(end):
    end.connection.socket.sendall(struct.pack("<I", LARGEST))
    with refused(errno.EMSGSIZE, LIMITS["FRAME_MAX_SIZE"]):
        end.connection.get_status()


def test_a_request_that_swells_when_decoded(end):
    with refused(errno.EMSGSIZE, LIMITS["DECODE_ARENA_SIZE"]):
        end.connection.post_send(qp=end.qp.handle, requests=[{}] * 60000)


def test_a_queues_worth_of_requests_fits_in_one(end):
    end.qp = end.create_qp(cap={"max_recv_wr": 4096, "max_recv_sge": 1})
    end.to_init()
    requests = [{"sg_list": [end.sge(0, PAGE)]}] * 4096
    assert end.connection.post_recv(queue=end.qp.handle, requests=requests) == 4096


@pytest.mark.parametrize("name, text", [
    ("CONFIG_MAX_BYTES", lambda size: "\n" * size),
    ("LINE_MAX_BYTES", lambda size: "[tenant a]\ndevices = " + ("dd," * size)[:size - 11] + "d"),
    ("TENANT_NAME_MAX", lambda size: f"[tenant {'t' * size}]\nqps = 1"),
    ("ROCE_NAME_MAX", lambda size: f"[roce {'r' * size}]\naddress = lo"),
    ("MAX_ROCE_DEVICES", lambda size: "".join(f"[roce {n}]\naddress=e{n}\n" for n in range(size))),
    ("CONFIG_MAX_SECTIONS", lambda size: "".join(f"[user {n}]\nqps = 1\n" for n in range(size))),
    ("CONFIG_MAX_ITEMS", lambda size: "[access]\n" + "".join(f"users={n}\n" for n in range(size))),
])
def test_the_configuration_file(tmp_path, name, text):
    path, limit = tmp_path / "verbsd.conf", LIMITS[name]
    command = [*MEMORY_CAP, build_path("daemon/verbsd", "release"), "--check-config",
               "--config", path]
    path.write_text(text(limit))
    run(command)
    path.write_text(text(limit + 1))
    result = run(command, check=False)
    assert result.returncode != 0
    assert re.search(rf"\b({limit}|{limit >> 20} MiB)\b", result.stderr.replace(str(path), ""))
