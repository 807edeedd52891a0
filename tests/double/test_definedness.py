"""No undefined byte, which could be another user's, reaches a ring, a region or a socket."""

import pytest

from harness import build_path, run
from harness.card import CARD, CardDaemon
from harness.rpc import Connection
from harness.verbs import IOVA, Endpoint, Opcode, SendFlag, WcStatus

TIMESTAMP = 1 << 7
TRANSFERS = (Opcode.SEND_WITH_IMM, Opcode.SEND, Opcode.RDMA_WRITE_WITH_IMM, Opcode.RDMA_WRITE,
             Opcode.RDMA_READ, Opcode.ATOMIC_FETCH_AND_ADD, Opcode.ATOMIC_CMP_AND_SWP)


def under_valgrind(config="", **options):
    """Any report makes the daemon exit with a status that fails the test."""
    return CardDaemon(config, executable=build_path("tests/double/verbsd-memcheck", "release"),
                      wrapper=["valgrind", "--quiet", "--error-exitcode=9"], **options)


def use_every_opcode_then_fail(connection, wc_flags):
    near, far = Endpoint(connection, CARD), Endpoint(connection, CARD)
    for end in near, far:
        end.cq = connection.create_cq(context=end.context, cqe=64, wc_flags=wc_flags).handle
    near.connect(far)
    for opcode in TRANSFERS:
        far.post_recv(far.sge(0, 8))
        near.post_send(opcode, near.sge(0, 8), remote_addr=IOVA, rkey=far.mr.rkey, imm_data=7,
                       send_flags=SendFlag.SIGNALED)
        assert near.completion().status == WcStatus.SUCCESS
    near.post_recv(near.sge(0, 8))
    near.post_send(Opcode.RDMA_READ, near.sge(0, 8), remote_addr=0, rkey=far.mr.rkey)
    assert [near.completion().status for _ in range(2)] == [WcStatus.REM_ACCESS_ERR,
                                                            WcStatus.WR_FLUSH_ERR]
    assert len(connection.poll_cq(cq=far.cq, count=8).completions) == 3
    return near


@pytest.mark.parametrize("driver", ["mlx4_core", "mlx5_core"])
def test_on_a_card(driver):
    with under_valgrind(driver=driver) as daemon, Connection(daemon.socket) as connection:
        for wc_flags in 0, TIMESTAMP:
            near = use_every_opcode_then_fail(connection, wc_flags)
        connection.query_qp(handle=near.qp.handle)
        connection.query_srq(handle=Endpoint(connection, CARD).create_one_of_each()["srq"])
        daemon.ctl("selftest", "--device", CARD)
        for command in "devices", "status", "tree", "metrics":
            daemon.ctl(command)


def test_on_soft0():
    with under_valgrind("[tenant other]\nsocket = {folder}/other/verbsd.sock\n") as daemon:
        run([build_path("tests/conformance/conformance", "release"), "soft0",
             daemon.folder / "other/verbsd.sock"], env=daemon.env)
        daemon.ctl("selftest", "--device", "soft0")
