"""The request arm_cq, on a CQ that already holds completions."""

import select

import pytest

from harness.rpc import Connection, EventSocket
from harness.verbs import Endpoint, Opcode, SendFlag, WcStatus


@pytest.mark.parametrize("solicited_only", [False, True])
def test_arming_announces_an_unpolled_completion_once(daemon, device, solicited_only):
    with Connection(daemon.socket) as client:
        near, far, events = Endpoint(client, device), Endpoint(client, device), EventSocket()
        channel = client.create_channel(handle=near.context, fd=events).handle
        near.cq = client.create_cq(context=near.context, cqe=8, channel=channel).handle
        near.connect(far)
        near.post_recv()
        far.post_send(Opcode.SEND, send_flags=SendFlag.SOLICITED | SendFlag.SIGNALED)
        assert far.completion().status == WcStatus.SUCCESS
        client.poll_cq(cq=near.cq, count=0)

        client.arm_cq(cq=near.cq, solicited_only=solicited_only)
        assert events.receive().cq == near.cq
        client.arm_cq(cq=near.cq, solicited_only=solicited_only)
        assert near.completion().status == WcStatus.SUCCESS
        assert not select.select([events.socket], [], [], 0)[0]
