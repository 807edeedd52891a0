"""The daemon on a card that behaves as mlx4 and mlx5 do."""

import errno

import pytest

from harness.card import CARD, CardDaemon
from harness.rpc import Connection, refused
from harness.verbs import Endpoint, Opcode

WITH_SLID, WITH_TIMESTAMP = 1 << 4, 1 << 7
WC_WITH_INV = 1 << 3


@pytest.fixture(params=["mlx4_core", "mlx5_core"])
def driver(request):
    return request.param


@pytest.fixture
def daemon(driver):
    with CardDaemon(driver=driver) as running:
        yield running


@pytest.fixture
def connection(daemon):
    with Connection(daemon.socket) as connected:
        yield connected


def exchange(connection, opcode, wc_flags=0, **fields):
    """The completions of the sender and the receiver, on a new pair of QPs."""
    near, far = Endpoint(connection, CARD), Endpoint(connection, CARD)
    for end in near, far:
        end.cq = connection.create_cq(context=end.context, cqe=8, wc_flags=wc_flags).handle
    near.connect(far)
    far.post_recv(far.sge(0, 8))
    near.post_send(opcode, near.sge(0, 8), **fields)
    return near.completion(), far.completion()


def test_selftest_passes(daemon):
    daemon.ctl("selftest", "--device", CARD)
    assert daemon.calls("reg_mr")


@pytest.mark.parametrize("wc_flags", [0, WITH_TIMESTAMP])
def test_fields_that_do_not_apply_are_zero(daemon, connection, wc_flags):
    with Connection(daemon.socket) as other:
        _, received = exchange(other, Opcode.SEND_WITH_IMM, wc_flags, imm_data=0x5ec2e7)
    assert received.imm_data == 0x5ec2e7
    sent, received = exchange(connection, Opcode.SEND, wc_flags)
    assert (sent.byte_len, sent.vendor_err, received.imm_data, received.vendor_err) == (0, 0, 0, 0)
    _, received = exchange(connection, Opcode.SEND_WITH_INV, wc_flags, invalidate_rkey=0x100)
    assert (received.wc_flags, received.invalidated_rkey) == (WC_WITH_INV, 0x100)


def test_timestamps_cost_the_slid_only_on_mlx4(connection, driver):
    sent, received = exchange(connection, Opcode.SEND, WITH_TIMESTAMP)
    assert sent.timestamp and received.timestamp
    assert (received.byte_len, received.slid) == (8, driver == "mlx5_core")
    if driver == "mlx4_core":
        with refused(errno.EOPNOTSUPP):
            exchange(connection, Opcode.SEND, WITH_TIMESTAMP | WITH_SLID)


def test_a_renamed_card_is_served_under_its_new_name(daemon, connection):
    Endpoint(connection, CARD)
    pkeys = (daemon.card / CARD).rename(daemon.card / "fabric0") / "ports/1/pkeys"
    pkeys.mkdir(parents=True)
    (pkeys / "0").write_text("0x8001\n")
    (daemon.card / "ibdev").write_text("fabric0\n")
    assert [device.name for device in connection.list_devices().devices] == ["fabric0", "soft0"]
    context = Endpoint(connection, "fabric0").context
    assert connection.query_pkey(context=context, port_num=1) == 0x8001
