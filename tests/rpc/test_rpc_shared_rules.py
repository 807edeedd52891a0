"""Rules that the daemon applies for every device, so that no backend has them."""

import errno

import pytest

from harness.rpc import refused
from harness.verbs import IOVA, PAGE, Access, Opcode, WcStatus

ZERO_BASED = 1 << 5
WC_WITH_FLOW_TAG = 1 << 9
CQ_IGNORE_OVERRUN = 1 << 1


def register_range(end, **fields):
    with open("/proc/self/mem", "r+b", buffering=0) as file:
        end.connection.share_address_space(fd=file.fileno())
    defaults = {"pd": end.pd, "address": PAGE, "length": 4 * PAGE, "access": Access.ALL}
    return end.connection.reg_range(**defaults | fields)


def register_buffer(end, **fields):
    return end.register(end.buffer.extent(), **fields)


@pytest.mark.parametrize("register", [register_buffer, register_range])
def test_a_zero_based_region_needs_an_iova_of_0(near, register):
    with refused(errno.EINVAL, "iova of 0"):
        register(near, iova=IOVA, access=Access.ALL | ZERO_BASED)


def test_a_zero_based_region_is_reached_by_offset(near, far):
    region = register_buffer(far, iova=0, access=Access.ALL | ZERO_BASED)
    near.connect(far)
    near.buffer.memory[:4] = b"zero"
    near.post_send(Opcode.RDMA_WRITE, near.sge(0, 4), remote_addr=PAGE + 1, rkey=region.rkey)
    assert near.completion().status == WcStatus.SUCCESS
    assert far.buffer.memory[PAGE:PAGE + 6] == b"\0zero\0"


def test_a_range_can_be_zero_based(near):
    assert register_range(near, iova=0, access=Access.ALL | ZERO_BASED).rkey


@pytest.mark.parametrize("register", [register_buffer, register_range])
def test_a_region_whose_iova_wraps_is_refused(near, register):
    with refused(errno.EINVAL, "iova 0xfffffffffffff000 runs past the end"):
        register(near, iova=2**64 - 0x1000)


@pytest.mark.parametrize("code, words, fields", [
    (errno.EOPNOTSUPP, "fields 0x200", {"wc_flags": WC_WITH_FLOW_TAG}),
    (errno.EOPNOTSUPP, "IGNORE_OVERRUN", {"flags": CQ_IGNORE_OVERRUN}),
    (errno.EINVAL, "flags 0x100", {"flags": 1 << 8})])
def test_a_cq_takes_only_known_flags(near, code, words, fields):
    with refused(code, words):
        near.connection.create_cq(context=near.context, cqe=1, **fields)


def test_a_cq_does_not_shrink_below_what_it_holds(near):
    near.connect(near)
    for _ in range(2):
        near.post_send(Opcode.RDMA_WRITE)
    near.connection.poll_cq(cq=near.cq, count=0)
    with refused(errno.EINVAL, "holds 2 completions"):
        near.connection.resize_cq(cq=near.cq, cqe=1)


def test_an_unknown_type_of_qp_is_refused(near):
    with refused(errno.EINVAL, "QP type 7"):
        near.create_qp(qp_type=7)


def test_no_qp_can_own_an_xrc_srq(client, near):
    xrcd = client.open_xrcd(context=near.context, create=True).handle
    srq = client.create_srq(pd=near.pd, xrcd=xrcd, cq=near.cq, attr={"max_wr": 1, "max_sge": 1})
    with refused(errno.EINVAL, "XRC SRQ"):
        near.create_qp(srq=srq.handle)


def test_only_a_ud_qp_joins_a_multicast_group(client, near):
    with refused(errno.EINVAL, "UD"):
        client.attach_mcast(qp=near.qp.handle, gid=b"\xff" + bytes(15), lid=0xc001)
