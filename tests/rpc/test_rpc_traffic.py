"""Traffic by plain requests, without rings, and the event sockets."""

import errno
import os
import select
import sys

import pytest

from harness.rpc import Connection, EventSocket, Refused, by_kind, pb, refused
from harness.verbs import IOVA, PAGE, Endpoint, Opcode, QpState, SendFlag, WcStatus

WC_RECV = 128
EVENT_SRQ_LIMIT_REACHED = 15


def test_send_write_read_and_atomics(daemon, device):
    with Connection(daemon.socket) as first, Connection(daemon.socket) as second:
        near, far = Endpoint(first, device), Endpoint(second, device)
        near.connect(far)
        here, there = near.buffer.memory, far.buffer.memory
        here[:PAGE] = data = os.urandom(PAGE)

        def perform(opcode, *sges, remote=0, **fields):
            near.post_send(opcode, *sges, wr_id=2**63 + opcode, remote_addr=IOVA + remote,
                           rkey=far.mr.rkey, **fields)
            completion = near.completion()
            assert (completion.wr_id, completion.status) == (2**63 + opcode, WcStatus.SUCCESS)

        far.post_recv(far.sge(1, 10), far.sge(100, 2000), wr_id=7)
        perform(Opcode.SEND_WITH_IMM, near.sge(0, 1500), imm_data=0x01020304)
        received = far.completion()
        assert (received.wr_id, received.opcode, received.qp_num) == (7, WC_RECV, far.qp.number)
        assert (received.byte_len, received.imm_data) == (1500, 0x01020304)
        assert there[1:11] + there[100:1590] == data[:1500]

        perform(Opcode.RDMA_WRITE, near.sge(0, PAGE), remote=PAGE + 3)
        assert there[PAGE + 3:2 * PAGE + 3] == data
        perform(Opcode.RDMA_READ, near.sge(2 * PAGE, 100), remote=PAGE + 4)
        assert here[2 * PAGE:2 * PAGE + 100] == data[1:101]

        perform(Opcode.RDMA_WRITE, inline_data=(40).to_bytes(8, sys.byteorder), remote=3 * PAGE,
                send_flags=SendFlag.SIGNALED | SendFlag.INLINE)
        perform(Opcode.ATOMIC_FETCH_AND_ADD, near.sge(0, 8), remote=3 * PAGE, compare_add=2)
        assert int.from_bytes(here[:8], sys.byteorder) == 40
        assert int.from_bytes(there[3 * PAGE:3 * PAGE + 8], sys.byteorder) == 42


def test_a_full_queue_says_how_many_fitted(client, near):
    near.to_init()
    with pytest.raises(Refused) as refusal:
        client.post_recv(queue=near.qp.handle, requests=[{"wr_id": n} for n in range(20)])
    assert (refusal.value.errno, refusal.value.reply.posted) == (errno.ENOMEM, 16)

    near.modify(0, QpState.ERR)
    flushed = [near.completion() for _ in range(16)]
    assert [(wc.wr_id, wc.status) for wc in flushed] == [
        (n, WcStatus.WR_FLUSH_ERR) for n in range(16)]


def test_a_qp_that_is_not_ready_refuses_to_send(near):
    with refused(errno.EINVAL, "RESET"):
        near.post_send(Opcode.SEND)


def write_past_the_end(near, far):
    near.connect(far)
    near.post_send(Opcode.RDMA_WRITE, near.sge(0, 8), wr_id=5, remote_addr=IOVA + 4 * PAGE - 5,
                   rkey=far.mr.rkey)
    return near.completion()


def test_a_failure_is_explained(client, near, far):
    failure = write_past_the_end(near, far)
    assert failure.status == WcStatus.REM_ACCESS_ERR
    assert "3 bytes past" in client.explain(cq=near.cq, wr_id=5, status=failure.status,
                                            qp_num=failure.qp_num)
    assert client.query_qp(handle=near.qp.handle).qp_state == QpState.ERR


def test_a_channel_gets_one_event_for_each_arming(client, near, far):
    events = EventSocket()
    channel = client.create_channel(handle=near.context, fd=events).handle
    near.cq = client.create_cq(context=near.context, cqe=8, channel=channel).handle
    near.connect(far)

    def deliver(flags):
        near.post_recv()
        far.post_send(Opcode.SEND, send_flags=flags)
        assert near.completion().status == WcStatus.SUCCESS

    client.arm_cq(cq=near.cq)
    deliver(0)
    assert events.receive().cq == near.cq
    deliver(SendFlag.SOLICITED)
    client.arm_cq(cq=near.cq, solicited_only=True)
    deliver(0)
    assert not select.select([events.socket], [], [], 0)[0]
    deliver(SendFlag.SOLICITED)
    assert events.receive().cq == near.cq

    client.destroy(handle=channel)
    assert events.receive() is None


def test_an_asynchronous_event_reaches_only_its_context(client, near, far):
    events, bystander = EventSocket(), EventSocket()
    near.context = client.open_device(name="soft0", fd=events).handle
    far.context = far.connection.open_device(name="soft0", fd=bystander).handle
    srq = client.create_srq(pd=near.pd, attr={"max_wr": 4, "max_sge": 1}).handle
    near.qp = near.create_qp(srq=srq)
    near.connect(far)
    client.post_recv(queue=srq, requests=[{}, {}])
    client.modify_srq(srq=srq, srq_limit=2)
    far.post_send(Opcode.SEND)

    event = events.receive().async_event
    assert (event.event_type, event.handle) == (EVENT_SRQ_LIMIT_REACHED, srq)
    far.connection.close()
    assert bystander.receive() is None


def test_a_watch_tells_a_clients_story(shared_daemon, client, near):
    events = EventSocket()
    client.watch(session=77, fd=events)
    with Connection(shared_daemon.socket, session=77) as other:
        watched = Endpoint(other)
        other.destroy(handle=other.alloc_pd(handle=watched.context).handle)
        with refused(errno.ENODEV):
            other.open_device(name="absent0")
        write_past_the_end(watched, near)

    story = events.activities_until(pb.Activity.TYPE_DISCONNECT)
    assert {activity.client.id for activity in story} == {other.id}
    assert [pb.Activity.Type.Name(activity.type) for activity in story[:5]] == [
        "TYPE_CONNECT", "TYPE_OPEN", "TYPE_CREATE", "TYPE_DESTROY", "TYPE_REFUSAL"]
    assert "absent0" in story[4].text
    assert any("3 bytes past" in activity.text for activity in story
               if activity.type == pb.Activity.TYPE_FAILURE)
    assert by_kind(story[-1].left_behind) == dict.fromkeys(
        ["context", "buffer", "pd", "mr", "cq", "qp"], 1)


def test_a_slow_watcher_is_told_how_much_it_lost(client, far):
    events = EventSocket()
    client.watch(types=1 << pb.Activity.TYPE_CREATE, fd=events)
    for _ in range(100):
        for _ in range(100):
            far.connection.send("alloc_pd", handle=far.context)
        assert not any(far.connection.receive().error for _ in range(100))

    seen = lost = 0
    while seen + lost < 10000:
        activity = events.receive().activity
        seen += activity.type == pb.Activity.TYPE_CREATE
        lost += activity.lost
    assert lost > 0 and seen + lost == 10000
