"""tshark and scapy judge every opcode that roce0 sends."""

import struct
import zlib

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP
from scapy.utils import RawPcapReader

import wire
from harness import Daemon, cm, run
from harness.clients import tenant_section, tenant_socket
from harness.network import network
from harness.rpc import Connection
from harness.verbs import IOVA, Access, Opcode, QpType, WcStatus
from wire import End

RELIABLE = {*range(wire.FETCH_ADD + 1), wire.SEND_LAST_INV, wire.SEND_ONLY_INV}
EVERY_OPCODE = {*RELIABLE, *(wire.XRC | opcode for opcode in RELIABLE),
                *(wire.UC | opcode for opcode in range(wire.READ)),
                wire.UD | wire.SEND_ONLY, wire.UD | wire.SEND_ONLY_IMM}
# REQ, REJ, REP, RTU, DREQ, DREP, SIDR_REQ and SIDR_REP.
CONNECTION_MESSAGES = {0x10, *range(0x12, 0x19)}
SENDS = [Opcode.SEND, Opcode.SEND_WITH_IMM]
WRITES = [Opcode.RDMA_WRITE, Opcode.RDMA_WRITE_WITH_IMM]
ATOMICS = [Opcode.ATOMIC_CMP_AND_SWP, Opcode.ATOMIC_FETCH_AND_ADD]


def exchange(near, far, opcode, length, **fields):
    receives = opcode in (*SENDS, Opcode.RDMA_WRITE_WITH_IMM, Opcode.SEND_WITH_INV)
    if receives:
        far.receive_into(0, 8192)
    near.post_send(opcode, near.sge(0, length), remote_addr=IOVA, rkey=far.mr.rkey,
                   remote_srqn=far.srq.number if far.srq else 0, **fields)
    assert near.completion().status == WcStatus.SUCCESS
    return far.completion() if receives else None


def send_everything(clients, addresses):
    for types in [QpType.RC] * 2, [QpType.UC] * 2, [QpType.XRC_SEND, QpType.XRC_RECV]:
        near, far = map(End, clients, types)
        near.join(addresses[1], far.qp.number)
        far.join(addresses[0], near.qp.number)
        near.memory[:] = far.memory[:] = b"\xa5" * len(near.memory)
        reliable = near.type != QpType.UC
        for opcode in SENDS + WRITES + [Opcode.RDMA_READ] * reliable:
            for length in 0, 61, 4 * wire.MTU + 2:
                exchange(near, far, opcode, length)
        for opcode in ATOMICS * reliable:
            exchange(near, far, opcode, 8)
        for length in [61, 2000] * reliable:
            if far.srq:
                # No window can be bound at an XRC target, so it answers with a NAK.
                near, far = map(End, clients, types)
                near.join(addresses[1], far.qp.number)
                far.join(addresses[0], near.qp.number)
                far.receive_into(0, 8192)
                near.post_send(Opcode.SEND_WITH_INV, near.sge(0, length),
                               remote_srqn=far.srq.number)
                assert near.completion().status == WcStatus.REM_ACCESS_ERR
                continue
            window = far.connection.alloc_mw(pd=far.pd, type=2)
            far.post_send(Opcode.BIND_MW, mw=window.handle, mr=far.mr.handle, rkey=window.rkey,
                          bind_addr=IOVA, bind_length=8, mw_access_flags=Access.REMOTE_READ)
            assert far.completion().status == WcStatus.SUCCESS
            exchange(near, far, Opcode.SEND_WITH_INV, length, invalidate_rkey=window.rkey)
    near, far = (End(client, QpType.UD) for client in clients)
    route = near.connection.create_ah(pd=near.pd, attr=near.route_to(addresses[1]))
    near.memory[:61] = b"\xa5" * 61
    for opcode in SENDS:
        exchange(near, far, opcode, 61, ah=route.handle, remote_qpn=far.qp.number)


def manage_connections(clients, addresses):
    near, far = map(cm.Channel, clients)
    listener = far.listen(addresses[1])
    caller = near.route_to(addresses[1], listener.port)
    accepted = cm.establish(caller, listener)
    caller.call("disconnect")
    accepted.expect(cm.Event.DISCONNECTED)
    accepted.call("disconnect")
    caller.expect(cm.Event.DISCONNECTED)
    for space, answer, event in ((cm.TCP, "reject", cm.Event.REJECTED),
                                 (cm.UDP, "accept", cm.Event.ESTABLISHED)):
        caller = near.route_to(addresses[1], far.listen(addresses[1], space=space).port, space)
        caller.shake("connect", private_data=b"question")
        far.take_request()[0].shake(answer, private_data=b"answer")
        caller.expect(event)


@pytest.fixture(scope="module", params=["address", "address6"])
def capture(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("capture") / "roce.pcap"
    with network() as hosts:
        addresses = [getattr(host, request.param) for host in hosts]
        # This process is outside their namespaces, where only a tenant may make connections.
        configs = [tenant_section("test", f"addresses = {address}\nports = 20000-20099")
                   for address in addresses]
        with Daemon(configs[0], roce=addresses[0], wrapper=hosts[0].prefix,
                    arguments=["--capture", str(path)]) as one, \
                Daemon(configs[1], roce=addresses[1], wrapper=hosts[1].prefix) as other, \
                Connection(tenant_socket(one, "test")) as near, \
                Connection(tenant_socket(other, "test")) as far:
            send_everything([near, far], addresses)
            manage_connections([near, far], addresses)
    return path


def test_tshark_knows_every_opcode_and_finds_no_fault(capture):
    fields = ["infiniband.bth.opcode", "infiniband.mad.attributeid", "_ws.malformed",
              "_ws.expert.message"]
    # It takes an empty send for RPC over RDMA, and finds that too short.
    lines = run(["tshark", "-n", "-r", capture, "--disable-protocol", "rpcordma",
                 "-o", "ip.check_checksum:TRUE", "-T", "fields",
                 *(f"-e{field}" for field in fields)]).stdout.splitlines()
    rows = [line.split("\t") for line in lines]
    assert [row for row in rows if any(row[2:])] == []
    assert {int(row[0]) for row in rows} == EVERY_OPCODE
    assert {int(row[1], 0) for row in rows if row[1]} >= CONNECTION_MESSAGES


def ipv6_crc(packet):
    """scapy has none for IPv6."""
    masked = bytearray(packet[:-4])
    masked[:4] = b"\x6f\xff\xff\xff"
    masked[7] = masked[46] = masked[47] = masked[52] = 0xff
    return struct.pack("<I", zlib.crc32(b"\xff" * 8 + masked))


def test_every_crc_is_right(capture):
    with capture.open("rb") as file:
        packets = [packet for packet, _ in RawPcapReader(file)]
    assert len(packets) > len(EVERY_OPCODE)
    for packet in packets:
        is_ipv4 = packet[0] >> 4 == 4
        assert packet[-4:] == (IP(packet)[BTH].compute_icrc(b"") if is_ipv4 else ipv6_crc(packet))
