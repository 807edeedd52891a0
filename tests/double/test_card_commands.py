"""A card's firmware commands keep nobody waiting but the client that caused them."""

import contextlib
import os

import pytest

from harness import wait_until
from harness.card import CARD, CardDaemon
from harness.rpc import Connection, EventSocket, details
from harness.verbs import Endpoint, Opcode, QpMask, QpState, QpType, WcStatus

GROUP = {"gid": b"\xff" + bytes(15), "lid": 0xc001}
TENANT = "[tenant keyed]\nsocket = {folder}/keyed/verbsd.sock\npkeys = 0xffff\n"


@pytest.fixture(params=["asan", "tsan"])
def card(request):
    with CardDaemon(TENANT, variant=request.param) as daemon:
        yield daemon


@contextlib.contextmanager
def held(card, call):
    """The call waits to read its result from a FIFO. Gives a function that awaits its start."""
    fifo, before = card.card / f"fail-{call}", len(card.calls(call))
    os.mkfifo(fifo)
    try:
        yield lambda: wait_until(lambda: card.calls(call)[before:], f"{call} to begin")
    finally:
        if card.calls(call)[before:]:
            with fifo.open("w"):
                fifo.unlink()


def pair(first, second):
    ends = Endpoint(first, CARD), Endpoint(second, CARD)
    for end in ends:
        end.gid_index = 0
    return ends


def exchange(sender, receiver):
    receiver.post_recv(receiver.sge(0, 8))
    sender.post_send(Opcode.SEND, sender.sge(0, 8))
    assert sender.completion().status == receiver.completion().status == WcStatus.SUCCESS


def commands(own):
    """Each call on the card, with a request that makes it."""
    made = own.create_one_of_each()
    datagram = own.create_qp(qp_type=QpType.UD).handle
    target = own.connection.create_qp(qp_type=QpType.XRC_RECV, xrcd=made["xrcd"])
    cap = {"max_send_wr": 1, "max_recv_wr": 1}
    for query in ("query_port", "query_pkey"):
        yield query, query, {"context": own.context, "port_num": 1}
    yield "alloc_pd", "alloc_pd", {"handle": own.context}
    yield "alloc_mw", "alloc_mw", {"pd": own.pd, "type": 1}
    yield "create_cq", "create_cq", {"context": own.context, "cqe": 1}
    yield "resize_cq", "resize_cq", {"cq": own.cq, "cqe": 128}
    yield "create_srq", "create_srq", {"pd": own.pd, "attr": {"max_wr": 1}}
    yield "modify_srq", "modify_srq", {"srq": made["srq"], "srq_limit": 1}
    yield "query_srq", "query_srq", {"handle": made["srq"]}
    yield "create_qp", "create_qp", {"qp_type": QpType.RC, "pd": own.pd, "send_cq": own.cq,
                                     "recv_cq": own.cq, "cap": cap}
    yield "open_qp", "open_qp", {"xrcd": made["xrcd"], "qp_num": target.number}
    yield "query_pkey", "modify_qp", {"qp": made["qp"], "attr_mask": QpMask.PORT,
                                      "attr": {"port_num": 1}}
    yield "modify_qp", "modify_qp", {"qp": made["qp"], "attr_mask": QpMask.STATE,
                                     "attr": {"qp_state": QpState.ERR}}
    yield "query_qp", "query_qp", {"handle": made["qp"]}
    yield "attach_mcast", "attach_mcast", {"qp": datagram, **GROUP}
    yield "detach_mcast", "detach_mcast", {"qp": datagram, **GROUP}
    own.connection.attach_mcast(qp=datagram, **GROUP)
    yield "detach_mcast", "destroy", {"handle": datagram}
    for call in ("destroy_qp", "destroy_srq", "destroy_cq", "destroy_ah", "dealloc_mw",
                 "close_xrcd", "dealloc_pd"):
        yield call, "destroy", {"handle": made[call.partition("_")[2]]}


def test_neighbours_work_while_a_command_is_held(card):
    with Connection(card.folder / "keyed/verbsd.sock") as slow, Connection(card.socket) as other:
        own, _ = pair(slow, slow)
        near, far = pair(other, other)
        near.connect(far)
        for call, request, fields in commands(own):
            with held(card, call) as begun:
                slow.send(request, **fields)
                assert begun()[0].thread == "worker", call
                exchange(near, far)
                other.destroy(handle=other.open_device(name="soft0").handle)
            assert not slow.receive().error, call


def test_own_traffic_has_a_turn_between_commands(card):
    with Connection(card.socket) as slow, Connection(card.socket) as other:
        own, peer = pair(slow, other)
        events = EventSocket()
        channel = slow.create_channel(handle=own.context, fd=events).handle
        own.cq = slow.create_cq(context=own.context, cqe=8, channel=channel).handle
        own.connect(peer)
        own.post_recv(own.sge(0, 8))
        slow.arm_cq(cq=own.cq)
        with held(card, "query_qp") as second_begun:
            with held(card, "alloc_pd") as first_begun:
                slow.send("alloc_pd", handle=own.context)
                slow.send("query_qp", handle=own.qp.handle)
                first_begun()
                peer.post_send(Opcode.SEND, peer.sge(0, 8))
                assert peer.completion().status == WcStatus.SUCCESS
            second_begun()
            assert events.receive()


def state_of(end):
    (qp,) = (item for item in end.connection.listing("objects", client=end.connection.id)
             if item.handle == end.qp.handle)
    return details(qp)["state"]


def test_a_failure_costs_one_query_on_a_worker(card):
    with Connection(card.socket) as connection:
        own, peer = pair(connection, connection)
        own.connect(peer)
        for _ in range(10):
            own.post_recv(own.sge(0, 8))
        own.post_send(Opcode.RDMA_WRITE, own.sge(0, 8), rkey=0)
        statuses = [own.completion().status for _ in range(11)]
        assert statuses == [WcStatus.REM_ACCESS_ERR] + 10 * [WcStatus.WR_FLUSH_ERR]
        assert state_of(own) == "ERR"
        assert [call.thread for call in card.calls("query_qp")] == ["worker"]


def test_an_overrun_waits_for_a_modify_and_stops_the_qp_on_a_worker(card):
    with Connection(card.socket) as slow, Connection(card.socket) as other:
        own, peer = pair(slow, other)
        own.cq = slow.create_cq(context=own.context, cqe=1).handle
        own.connect(peer)
        for _ in range(2):
            own.post_recv(own.sge(0, 8))
        path = own.path()
        with held(card, "modify_qp") as begun:
            slow.send("modify_qp", qp=own.qp.handle, attr_mask=QpMask.STATE | QpMask.AV,
                      attr={"qp_state": QpState.RTS, "ah_attr": path})
            begun()
            for _ in range(2):
                peer.post_send(Opcode.SEND, peer.sge(0, 8))
                assert peer.completion().status == WcStatus.SUCCESS
        assert not slow.receive().error
        wait_until(lambda: state_of(own) == "ERR", "the overrun to stop the QP")
        assert slow.query_qp(handle=own.qp.handle).qp_state == QpState.ERR
        assert {call.thread for call in card.calls("modify_qp")} == {"worker"}
