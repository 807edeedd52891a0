"""A window's key serves only its own PD and QP, and is no local key."""

import pytest

from harness.card import CARD, CardDaemon
from harness.rpc import Connection
from harness.verbs import IOVA, Access, Endpoint, Opcode, WcStatus

MW_BIND_ERR = 6
on_both = pytest.mark.parametrize("name", ["soft0", CARD])


@pytest.fixture(scope="module")
def card_daemon():
    with CardDaemon() as running:
        yield running


@pytest.fixture
def end(card_daemon, name):
    with Connection(card_daemon.socket) as connection:
        end = Endpoint(connection, name)
        loop_back(end)
        yield end


def loop_back(end, **fields):
    """Gives the endpoint a new QP that talks to itself."""
    end.qp = end.create_qp(**fields)
    end.connect(end)


def new_pd(end):
    return end.connection.alloc_pd(handle=end.context).handle


def status_of(end, opcode, *sges, **fields):
    end.post_send(opcode, *sges, **fields)
    return end.completion().status


def bind(end, window_pd, mr):
    """The status, and the window's new key."""
    window = end.connection.alloc_mw(pd=window_pd, type=2)
    rkey = window.rkey ^ 1
    return status_of(end, Opcode.BIND_MW, mw=window.handle, mr=mr.handle, bind_addr=IOVA,
                     bind_length=64, rkey=rkey, mw_access_flags=Access.REMOTE_WRITE), rkey


def bound_key(end):
    status, rkey = bind(end, end.pd, end.mr)
    assert status == WcStatus.SUCCESS
    return rkey


@on_both
def test_a_window_of_another_pd_is_not_bound(end):
    assert bind(end, new_pd(end), end.mr)[0] == MW_BIND_ERR


@on_both
def test_a_region_of_another_pd_backs_no_window(end):
    assert bind(end, end.pd, end.register(end.buffer.extent(), pd=new_pd(end)))[0] == MW_BIND_ERR


@on_both
def test_a_window_key_is_no_lkey(end):
    window = end.connection.alloc_mw(pd=end.pd, type=1)
    key = window.rkey & ~0xff | (window.rkey + 1) & 0xff
    assert status_of(end, Opcode.BIND_MW, mw=window.handle, mr=end.mr.handle, bind_addr=IOVA,
                     bind_length=64, rkey=key) == WcStatus.SUCCESS
    assert status_of(end, Opcode.RDMA_WRITE, end.sge(0, 8) | {"lkey": key}, remote_addr=IOVA + 8,
                     rkey=end.mr.rkey) == WcStatus.LOC_PROT_ERR


@on_both
def test_only_the_current_key_invalidates(end):
    assert status_of(end, Opcode.LOCAL_INV, invalidate_rkey=bound_key(end)) == WcStatus.SUCCESS
    assert status_of(end, Opcode.LOCAL_INV, invalidate_rkey=bound_key(end) ^ 1) == MW_BIND_ERR


@on_both
def test_a_qp_of_another_pd_does_not_invalidate(end):
    rkey = bound_key(end)
    loop_back(end, pd=new_pd(end))
    assert status_of(end, Opcode.LOCAL_INV, invalidate_rkey=rkey) == MW_BIND_ERR


@pytest.mark.parametrize("name", ["soft0"])
def test_a_send_through_another_qp_does_not_invalidate(end):
    rkey = bound_key(end)
    loop_back(end)
    end.post_recv()
    end.post_send(Opcode.SEND_WITH_INV, invalidate_rkey=rkey)
    assert WcStatus.SUCCESS not in (end.completion().status, end.completion().status)
