"""Each bad request gets an errno and a sentence, and the connection and its objects stay."""

import errno
import fcntl
import os

import pytest

from harness.clients import is_inert
from harness.rpc import Connection, EventSocket, Refused, refused
from harness.verbs import (IOVA, PAGE, SIZE_SEALS, Access, Endpoint, Opcode, QpMask, QpState,
                           QpType, SendFlag, memfd)

MULTICAST_GID = b"\xff\x12" + bytes(13) + b"\x01"

# Every place where a request takes a handle: its kind, and a use of the handle there.
HANDLE_USES = [
    ("context", lambda c, h, e: c.query_device(handle=h)),
    ("context", lambda c, h, e: c.query_port(context=h, port_num=1)),
    ("context", lambda c, h, e: c.query_gid(context=h, port_num=1)),
    ("context", lambda c, h, e: c.query_pkey(context=h, port_num=1)),
    ("context", lambda c, h, e: c.alloc_pd(handle=h)),
    ("context", lambda c, h, e: c.open_xrcd(context=h, create=True)),
    ("context", lambda c, h, e: c.create_channel(handle=h, fd=EventSocket())),
    ("context", lambda c, h, e: c.create_cq(context=h, cqe=1)),
    ("buffer", lambda c, h, e: e.register({"buffer": h, "offset": 0, "length": 1})),
    ("pd", lambda c, h, e: e.register(e.buffer.extent(), pd=h)),
    ("pd", lambda c, h, e: c.alloc_mw(pd=h, type=1)),
    ("pd", lambda c, h, e: c.create_ah(pd=h, attr=e.path())),
    ("pd", lambda c, h, e: c.create_srq(pd=h, attr={"max_wr": 1, "max_sge": 1})),
    ("pd", lambda c, h, e: e.create_qp(pd=h)),
    ("mr", lambda c, h, e: c.read_mr(mr=h, length=1)),
    ("mr", lambda c, h, e: c.write_mr(mr=h, data=b"x")),
    ("channel", lambda c, h, e: c.create_cq(context=e.context, cqe=1, channel=h)),
    ("cq", lambda c, h, e: c.resize_cq(cq=h, cqe=8)),
    ("cq", lambda c, h, e: c.arm_cq(cq=h)),
    ("cq", lambda c, h, e: c.poll_cq(cq=h, count=1)),
    ("cq", lambda c, h, e: e.create_qp(send_cq=h)),
    ("cq", lambda c, h, e: e.create_qp(recv_cq=h)),
    ("xrcd", lambda c, h, e: c.create_qp(qp_type=QpType.XRC_RECV, xrcd=h)),
    ("xrcd", lambda c, h, e: c.open_qp(xrcd=h, qp_num=1)),
    ("xrcd", lambda c, h, e: c.create_srq(pd=e.pd, xrcd=h, cq=e.cq,
                                          attr={"max_wr": 1, "max_sge": 1})),
    ("srq", lambda c, h, e: c.modify_srq(srq=h)),
    ("srq", lambda c, h, e: c.query_srq(handle=h)),
    ("srq", lambda c, h, e: c.post_recv(queue=h, requests=[{}])),
    ("srq", lambda c, h, e: e.create_qp(srq=h)),
    ("qp", lambda c, h, e: c.modify_qp(qp=h, attr_mask=QpMask.STATE, attr={})),
    ("qp", lambda c, h, e: c.query_qp(handle=h)),
    ("qp", lambda c, h, e: c.attach_mcast(qp=h, gid=MULTICAST_GID, lid=0xc001)),
    ("qp", lambda c, h, e: c.detach_mcast(qp=h, gid=MULTICAST_GID, lid=0xc001)),
    ("qp", lambda c, h, e: c.post_send(qp=h, requests=[{}])),
    ("qp", lambda c, h, e: c.post_recv(queue=h, requests=[{}])),
]


@pytest.fixture
def made(client, near):
    """One object of each kind, and a check that the test neither added nor removed any."""
    handles = near.create_one_of_each()
    yield handles
    listed = {item.handle for item in client.listing("objects", client=client.id)}
    assert listed == set(handles.values())


@pytest.mark.parametrize("fault", ["unknown", "wrong kind", "foreign", "stale"])
def test_a_bad_handle_is_refused_everywhere(client, near, far, made, fault):
    if fault == "unknown":
        bad = {kind: handle | (2**22 - 1) for kind, handle in made.items()}
    elif fault == "wrong kind":
        bad = dict.fromkeys(made, made["mw"])
    elif fault == "foreign":
        bad = far.create_one_of_each()
    else:
        bad = Endpoint(client).create_one_of_each()
        client.destroy(handle=bad["context"])
        client.destroy(handle=bad["buffer"])

    for kind, use in HANDLE_USES:
        with refused(errno.ESTALE if fault == "stale" else errno.EINVAL):
            use(client, bad[kind], near)


def test_destroy_refuses_what_was_never_this_clients(client, far, made):
    for handle in (far.pd, made["pd"] | (2**22 - 1), 2**64 - 1, 1):
        with refused(errno.EINVAL, "handle"):
            client.destroy(handle=handle)
    assert far.connection.alloc_mw(pd=far.pd, type=1).handle


def test_objects_of_two_contexts_do_not_mix(client, near, made):
    other = Endpoint(client)
    with refused(errno.EINVAL, "context"):
        near.create_qp(send_cq=other.cq)
    with refused(errno.EINVAL, "context"):
        client.create_cq(context=other.context, cqe=1, channel=made["channel"])
    client.destroy(handle=other.context)


# A word that the reason must have, and the request.
BAD_VALUES = {
    "access flag": ("access", lambda c, e: e.register(e.buffer.extent(), access=1 << 15)),
    "remote write alone":
        ("LOCAL_WRITE", lambda c, e: e.register(e.buffer.extent(), access=Access.REMOTE_WRITE)),
    "extent too long": ("buffer", lambda c, e: e.register(e.buffer.extent(1, 4 * PAGE))),
    "extent past the end": ("buffer", lambda c, e: e.register(e.buffer.extent(8 * PAGE, 1))),
    "extent wraps": ("buffer", lambda c, e: e.register(e.buffer.extent(2**64 - PAGE, 2 * PAGE))),
    "extents meet inside a page":
        ("page", lambda c, e: e.register(e.buffer.extent(0, 5), e.buffer.extent(PAGE, 5))),
    "empty extent":
        ("empty", lambda c, e: e.register(e.buffer.extent(0, 0), e.buffer.extent(PAGE, 5))),
    "iova off the page offset": ("iova", lambda c, e: e.register(e.buffer.extent(), iova=IOVA + 1)),
    "iova wraps": ("iova", lambda c, e: e.register(e.buffer.extent(), iova=2**64 - PAGE)),
    "read past the end": ("MR", lambda c, e: c.read_mr(mr=e.mr.handle, offset=4 * PAGE, length=1)),
    "write wraps": ("MR", lambda c, e: c.write_mr(mr=e.mr.handle, offset=2**64 - 1, data=b"xy")),
    "window type": ("type", lambda c, e: c.alloc_mw(pd=e.pd, type=3)),
    "empty CQ": ("CQ", lambda c, e: c.create_cq(context=e.context, cqe=0)),
    "huge CQ": ("CQ", lambda c, e: c.create_cq(context=e.context, cqe=2**32 - 1)),
    "huge queue": ("send", lambda c, e: e.create_qp(cap={"max_send_wr": 2**32 - 1})),
    "port 0": ("port", lambda c, e: c.query_port(context=e.context, port_num=0)),
    "port 257": ("port", lambda c, e: c.query_port(context=e.context, port_num=257)),
    "GID index": ("GID", lambda c, e: c.query_gid(context=e.context, port_num=1, index=2**31)),
    "P_Key index": ("P_Key", lambda c, e: c.query_pkey(context=e.context, port_num=1, index=2**31)),
    "short GID": ("gid", lambda c, e: c.create_ah(pd=e.pd, attr=e.path(dgid=b"short"))),
    "attribute too wide": ("sl", lambda c, e: c.create_ah(pd=e.pd, attr=e.path(sl=256))),
    "attribute mask": ("mask", lambda c, e: e.modify(1 << 30, QpState.RESET)),
    "missing attribute": ("IBV_QP_PORT", lambda c, e: e.modify(0, QpState.INIT)),
    "skipped state": ("RTS", lambda c, e: e.to_rts()),
}


@pytest.mark.parametrize("case", BAD_VALUES)
def test_a_bad_value_is_named(client, near, made, case):
    word, request = BAD_VALUES[case]
    with refused(errno.EINVAL, word):
        request(client, near)


def test_requests_with_nothing_filled_in_are_refused(client, near, made):
    with refused(errno.EINVAL):
        client.create_ah(pd=near.pd)
    with refused(errno.EINVAL):
        client.create_srq(pd=near.pd)
    with refused(errno.EINVAL):
        client.modify_qp(qp=near.qp.handle, attr_mask=QpMask.STATE | QpMask.AV)


def test_a_missing_descriptor_is_named(client, near, made):
    with refused(errno.EBADF, "memfd"):
        client.share_buffer()
    with refused(errno.EBADF, "event socket"):
        client.create_channel(handle=near.context)


def read_only_memfd():
    writable = memfd(PAGE)
    try:
        return os.open(f"/proc/self/fd/{writable}", os.O_RDONLY)
    finally:
        os.close(writable)


BAD_DESCRIPTORS = {
    "unsealed": ("seal", lambda: memfd(PAGE, 0)),
    "may shrink": ("seal", lambda: memfd(PAGE, fcntl.F_SEAL_GROW)),
    "may grow": ("seal", lambda: memfd(PAGE, fcntl.F_SEAL_SHRINK)),
    "write-sealed": ("writ", lambda: memfd(PAGE, SIZE_SEALS | fcntl.F_SEAL_WRITE)),
    "read-only": ("writ", read_only_memfd),
    "plain file": ("memfd", lambda: os.open(__file__, os.O_RDONLY)),
    "eventfd": ("memfd", lambda: os.eventfd(0)),
}


@pytest.mark.parametrize("case", BAD_DESCRIPTORS)
def test_a_bad_descriptor_is_refused(client, near, made, case):
    word, make = BAD_DESCRIPTORS[case]
    with open(make(), "rb", buffering=0) as file:
        with refused(errno.EINVAL, word):
            client.share_buffer(fd=file.fileno())
        with refused((errno.EINVAL, errno.ENOTSOCK), "socket"):
            client.create_channel(handle=near.context, fd=file.fileno())


@pytest.mark.parametrize("request_name", ["share_buffer", "get_status"])
def test_a_descriptor_that_is_refused_or_not_wanted_is_closed(client, request_name):
    events = EventSocket()
    client.send(request_name, fd=events)
    client.receive()
    assert events.receive() is None


def test_a_missing_device_is_named_in_plain_text(client, made):
    with refused(errno.ENODEV, "mlx5_9"):
        client.open_device(name="mlx5_9")
    with pytest.raises(Refused) as refusal:
        client.open_device(name="\x1b[2J\u009b" + "\u00e9" * 300)
    assert is_inert(refusal.value.reason)


def test_what_is_not_offered_gives_eopnotsupp(client, near, far, made):
    access_on_demand = 1 << 6
    with refused(errno.EOPNOTSUPP):
        near.create_qp(qp_type=QpType.RAW_PACKET)
    with refused(errno.EOPNOTSUPP):
        near.register(near.buffer.extent(), access=access_on_demand)
    near.connect(far)
    with refused(errno.EOPNOTSUPP):
        near.post_send(Opcode.TSO)
    with refused(errno.EOPNOTSUPP):
        near.post_send(Opcode.SEND, send_flags=SendFlag.IP_CSUM)
    assert client.query_qp(handle=near.qp.handle).qp_state == QpState.RTS


@pytest.mark.vm
def test_a_verb_that_the_device_lacks_gives_eopnotsupp(daemon):
    with Connection(daemon.socket) as client:
        endpoint = Endpoint(client, "rxe0")
        with refused(errno.EOPNOTSUPP):
            client.open_xrcd(context=endpoint.context, create=True)
        assert endpoint.pd
