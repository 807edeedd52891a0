"""A page fault that does not end holds up its memory's owner, and nobody else."""

import ctypes
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Daemon, wait_until
from harness.clients import tenant_section, tenant_socket
from harness.rpc import Connection, EventSocket
from harness.verbs import PAGE, Access, Endpoint, Opcode, SendFlag, WcStatus

QKEY = 7


def reach_by_address(connection, pid, address):
    """An endpoint whose `mr` is a page of that process."""
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        connection.share_address_space(fd=memory.fileno())
    endpoint = Endpoint(connection)
    endpoint.address = address
    endpoint.mr = connection.reg_range(pd=endpoint.pd, address=address, iova=address, length=PAGE,
                                       access=Access.ALL)
    endpoint.sge = lambda offset, length: {"addr": address + offset, "length": length,
                                           "lkey": endpoint.mr.lkey}
    return endpoint


@pytest.fixture
def hosts():
    with Daemon(tenant_section("slow") + tenant_section("quick")) as daemon:
        yield daemon


@pytest.fixture
def slow(hosts, tmp_path):
    """Its region is a file that is not read until release() is called."""
    command = ["unshare", "--user", "--map-root-user", "--mount", sys.executable,
               Path(__file__).with_name("slow_file.py"), tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
                          bufsize=1) as process, Connection(tenant_socket(hosts, "slow")) as client:
        try:
            endpoint = reach_by_address(client, process.pid, int(process.stdout.readline()))
            endpoint.process = process
            endpoint.await_fault = process.stdout.readline
            endpoint.release = lambda: process.stdin.write("\n")
            yield endpoint
        finally:
            process.kill()


@pytest.fixture
def quick(hosts):
    with Connection(tenant_socket(hosts, "quick")) as client:
        memory = ctypes.create_string_buffer(b"q" * 64, PAGE)
        endpoint = reach_by_address(client, os.getpid(), ctypes.addressof(memory))
        endpoint.memory = memory
        yield endpoint


def bytes_of(slow, offset, length):
    with open(f"/proc/{slow.process.pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), length, slow.address + offset)


def still_works(quick):
    """On another QP, but with the same memory, CQ and workers."""
    stuck, quick.qp = quick.qp, quick.create_qp()
    quick.connect(quick)
    quick.post_send(Opcode.RDMA_WRITE, quick.sge(0, 8), remote_addr=quick.address + 512,
                    rkey=quick.mr.rkey, wr_id=99)
    assert (quick.completion().wr_id, quick.memory[512:520]) == (99, b"q" * 8)
    quick.connection.destroy(handle=quick.qp.handle)
    quick.qp = stuck


def aim(opcode, requester, responder):
    requester.post_send(opcode, requester.sge(0, 8), remote_addr=responder.address,
                        rkey=responder.mr.rkey, compare_add=1)


@pytest.mark.parametrize("opcode, slow_asks, slow_gets, quick_gets", [
    (Opcode.RDMA_WRITE, False, b"qq", b"qq"),
    (Opcode.RDMA_WRITE, True, b"ff", b"ff"),
    (Opcode.RDMA_READ, False, b"ff", b"ff"),
    (Opcode.RDMA_READ, True, b"qq", b"qq"),
    (Opcode.ATOMIC_FETCH_AND_ADD, False, b"gf", b"ff"),
])
def test_a_peer_goes_on_and_the_request_ends_later(slow, quick, opcode, slow_asks, slow_gets,
                                                   quick_gets):
    requester, responder = (slow, quick) if slow_asks else (quick, slow)
    quick.connect(slow)
    aim(opcode, requester, responder)
    slow.await_fault()
    still_works(quick)
    slow.release()
    assert requester.completion().status == WcStatus.SUCCESS
    assert (bytes_of(slow, 0, 2), quick.memory[:2]) == (slow_gets, quick_gets)


def test_a_peer_can_deregister_and_is_then_left_alone(slow, quick):
    quick.connect(slow)
    aim(Opcode.RDMA_WRITE, slow, quick)
    slow.await_fault()
    quick.connection.destroy(handle=quick.mr.handle)
    slow.release()
    assert slow.completion().status == WcStatus.REM_ACCESS_ERR
    assert quick.memory[:8] == b"q" * 8


def test_a_peer_can_leave(hosts, slow, quick):
    quick.connect(slow)
    aim(Opcode.RDMA_WRITE, quick, slow)
    slow.await_fault()
    quick.connection.close()
    wait_until(lambda: hosts.status()["clients"] == 1, "the peer to be cleaned up")


def is_answered(connection):
    return bool(select.select([connection.socket], [], [], 0.2)[0])


def test_deregistration_returns_only_after_the_access(slow, quick):
    quick.connect(slow)
    aim(Opcode.RDMA_WRITE, quick, slow)
    slow.await_fault()
    slow.connection.send("destroy", handle=slow.mr.handle)
    assert not is_answered(slow.connection)
    slow.release()
    assert slow.connection.receive().error == 0
    assert bytes_of(slow, 0, 8) == b"q" * 8


def test_a_receive_is_flushed_only_after_the_access(slow, quick):
    quick.connect(slow)
    slow.post_recv(slow.sge(0, 8), wr_id=1)
    quick.post_send(Opcode.SEND, quick.sge(0, 8))
    slow.await_fault()
    slow.post_send(Opcode.SEND, slow.sge(PAGE, 8), wr_id=2)  # outside its region
    assert not slow.connection.poll_cq(cq=slow.cq, count=1).completions
    slow.release()
    assert [slow.completion().status for _ in range(2)] == [WcStatus.LOC_PROT_ERR,
                                                            WcStatus.WR_FLUSH_ERR]


def test_the_last_wqe_event_follows_the_flush(hosts, slow, quick):
    events = EventSocket()
    client = slow.connection
    slow.context = client.open_device(name="soft0", fd=events).handle
    slow.pd = client.alloc_pd(handle=slow.context).handle
    slow.mr = client.reg_range(pd=slow.pd, address=slow.address, iova=slow.address, length=PAGE,
                               access=Access.ALL)
    srq = client.create_srq(pd=slow.pd, attr={"max_wr": 1, "max_sge": 1}).handle
    slow.qp = slow.create_qp(srq=srq)
    quick.connect(slow)
    client.post_recv(queue=srq, requests=[{"sg_list": [slow.sge(0, 8)]}])
    quick.post_send(Opcode.SEND, quick.sge(0, 8))
    slow.await_fault()
    slow.post_send(Opcode.SEND, slow.sge(PAGE, 8))  # outside its region
    assert not is_answered(events)
    slow.release()
    assert events.receive().async_event.event_type == 16  # IBV_EVENT_QP_LAST_WQE_REACHED
    assert len(client.poll_cq(cq=slow.cq, count=4).completions) == 2


def test_a_datagram_waits_for_its_receiver_alone(slow, quick):
    for end in slow, quick:
        end.bring_up_ud(QKEY)
    slow.post_recv(slow.sge(0, 48))
    ah = quick.connection.create_ah(pd=quick.pd, attr=quick.path()).handle
    quick.post_send(Opcode.SEND, quick.sge(0, 8), ah=ah, remote_qpn=slow.qp.number,
                    remote_qkey=QKEY, send_flags=SendFlag.SIGNALED)
    slow.await_fault()
    assert quick.completion().status == WcStatus.SUCCESS
    assert not slow.connection.poll_cq(cq=slow.cq, count=1).completions
    slow.release()
    assert slow.completion().byte_len == 48
    assert bytes_of(slow, 40, 8) == b"q" * 8


def test_the_memory_of_an_exited_process_does_not_read_as_zeros(slow, quick):
    """Here its connection outlives it, as it does for a moment when any process dies."""
    for near, far in (quick, slow), (slow, quick):
        near.bring_up(far.qp.number, timeout=1, retry_cnt=0, rnr_retry=0)
    slow.process.kill()
    slow.process.wait()
    aim(Opcode.RDMA_READ, quick, slow)
    assert quick.completion().status == 12  # IBV_WC_RETRY_EXC_ERR
    assert quick.memory[:8] == b"q" * 8
