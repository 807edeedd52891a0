"""What the drop-in chooses for its connection: room as on cards, and word of a silent daemon."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from compat_tools import background, verbsctl_run
from harness import run, wait_until
from harness.process import DEADLINE

LOOPBACK = """
import sys, time
from pyverbs.addr import AHAttr
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR
RC, RDMA_WRITE, REMOTE_WRITE = 2, 0, 2
context = Context(name="soft0")
pd, cq = PD(context), CQ(context, 16)
qp = QP(pd, QPInitAttr(qp_type=RC, scq=cq, rcq=cq, cap=QPCap(max_send_wr=16), sq_sig_all=1))
attr = QPAttr()
attr.ah_attr = AHAttr(dlid=context.query_port(1).lid)
attr.dest_qp_num, attr.qp_access_flags, attr.path_mtu = qp.qp_num, REMOTE_WRITE, 3
qp.to_rts(attr)
def post():
    qp.post_send(SendWR(opcode=RDMA_WRITE, num_sge=1, sg=[SGE(0, 0, 0)]))
def wait():
    while not (polled := cq.poll()[1]):
        time.sleep(0.001)
    assert polled[0].status == 0
"""


def on_drop_in(program):
    return [*verbsctl_run(), sys.executable, "-u", "-c", LOOPBACK + program]


def test_posting_without_polling_ends_in_enomem(daemon):
    program = """
for _ in range(2):
    try:
        for count in range(100):
            post()
            context.query_port(1)
    except PyverbsRDMAError as error:
        print(count, error.error_code)
    for _ in range(count):
        wait()
"""
    assert run(on_drop_in(program), env=daemon.env).stdout == f"16 {errno.ENOMEM}\n" * 2


@pytest.mark.parametrize("action", ["PD(context)", "post(); wait()"], ids=["request", "poll"])
def test_a_stopped_daemon_is_reported_once_and_waited_for(daemon, action):
    program = f"print('ready'); sys.stdin.read(); {action}; print('done')"
    with background(on_drop_in(program), env=daemon.env, stdin=subprocess.PIPE) as process:
        wait_until(lambda: "ready" in process.output(), "the program")
        os.kill(daemon.pid, signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, daemon.pid, os.WSTOPPED)
            process.stdin.close()
            wait_until(lambda: "verbsd: " in process.output(), "the report")
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
        assert process.wait(DEADLINE) == 0
        ready, report, done = process.output().splitlines()
    assert f"{daemon.socket} has not answered for 3 s" in report and done == "done"
