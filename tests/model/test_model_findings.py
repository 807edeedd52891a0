"""Short cases of the graph that random runs meet too seldom."""

import pytest

from harness.rpc import Connection, by_kind
from harness.verbs import IOVA, PAGE, Access, Endpoint, Opcode, SendFlag, WcStatus


@pytest.fixture
def end(daemon):
    with Connection(daemon.socket) as connection:
        yield Endpoint(connection)


def loop_back(end):
    end.connect(end)


def test_an_srq_lends_its_pd_only_to_receives(end):
    other_pd = end.connection.alloc_pd(handle=end.context).handle
    other_mr = end.register(end.buffer.extent(), pd=other_pd)
    srq = end.connection.create_srq(pd=other_pd, attr={"max_wr": 1, "max_sge": 1}).handle
    end.qp = end.create_qp(srq=srq)
    loop_back(end)

    end.connection.post_recv(queue=srq,
                             requests=[{"sg_list": [end.sge(8, 8) | {"lkey": other_mr.lkey}]}])
    end.post_send(Opcode.SEND, end.sge(0, 8))
    assert [end.completion().status for _ in range(2)] == [WcStatus.SUCCESS] * 2
    for mr, status in (end.mr, WcStatus.SUCCESS), (other_mr, WcStatus.REM_ACCESS_ERR):
        end.post_send(Opcode.RDMA_WRITE, end.sge(0, 8), remote_addr=IOVA + 8, rkey=mr.rkey)
        assert end.completion().status == status


@pytest.mark.parametrize("failing", [1, 2, 3])
def test_a_window_follows_the_last_bind_of_a_chain_that_succeeded(end, failing):
    loop_back(end)
    mw = end.connection.alloc_mw(pd=end.pd, type=1)
    regions = [end.register(end.buffer.extent()).handle for _ in range(4)]
    end.connection.post_send(qp=end.qp.handle, requests=[
        {"opcode": Opcode.BIND_MW, "send_flags": SendFlag.SIGNALED, "mw": mw.handle, "mr": mr,
         "rkey": mw.rkey + index + 1, "mw_access_flags": Access.REMOTE_READ, "bind_addr": IOVA,
         "bind_length": 100 * PAGE if index == failing else 8}
        for index, mr in enumerate(regions)])
    assert [end.completion().status == WcStatus.SUCCESS for _ in regions] == [
        index < failing for index in range(4)]

    bound = regions.pop(failing - 1)
    for mr in regions:
        assert by_kind(end.connection.destroy(handle=mr).counts) == {"mr": 1}
    assert by_kind(end.connection.destroy(handle=bound).counts) == {"mr": 1, "mw": 1}
