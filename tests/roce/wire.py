"""Both ends of the wire for tests: a client of roce0, and a peer that is a plain UDP socket."""

import ipaddress
import socket
import struct
import zlib
from typing import NamedTuple

from harness.network import ROCE, ROCE_PORT, free_address
from harness.rpc import EventSocket
from harness.verbs import Access, Buffer, Endpoint, QpMask, QpState, QpType

MTU = 1024
PEER_QP = 77

(SEND_FIRST, SEND_MIDDLE, SEND_LAST, SEND_LAST_IMM, SEND_ONLY, SEND_ONLY_IMM, WRITE_FIRST,
 WRITE_MIDDLE, WRITE_LAST, WRITE_LAST_IMM, WRITE_ONLY, WRITE_ONLY_IMM, READ, RESPONSE_FIRST,
 RESPONSE_MIDDLE, RESPONSE_LAST, RESPONSE_ONLY, ACKNOWLEDGE, ATOMIC_ACKNOWLEDGE, COMPARE_SWAP,
 FETCH_ADD, _, SEND_LAST_INV, SEND_ONLY_INV) = range(24)
UC, UD, XRC = 0x20, 0x60, 0xa0
ACK, RNR_NAK = 0x1f, 0x20
BAD_RESP_ERR, REM_INV_REQ_ERR, REM_OP_ERR, RETRY_EXC_ERR = 7, 9, 11, 12
NAK_SEQUENCE, NAK_INVALID, NAK_ACCESS, NAK_OPERATION = range(0x60, 0x64)


def gid(address):
    return ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}").packed


def counters(daemon):
    return daemon.status()["links"][ROCE]


class End(Endpoint):
    """A QP of roce0 with 64 KiB of memory. An XRC target has `srq`."""

    def __init__(self, connection, qp_type=QpType.RC):
        super().__init__(connection, ROCE)
        self.events = EventSocket()
        self.context = connection.open_device(name=ROCE, fd=self.events).handle
        self.type = qp_type
        self.buffer = Buffer(connection, 1 << 16)
        self.memory = self.buffer.memory
        self.srq = None
        if qp_type == QpType.XRC_RECV:
            self.xrcd = connection.open_xrcd(context=self.context, create=True).handle
            self.srq = self.create_xrc_srq()
            self.qp = connection.create_qp(qp_type=qp_type, xrcd=self.xrcd)
        elif qp_type == QpType.XRC_SEND:
            self.qp = self.create_qp(qp_type=qp_type, recv_cq=0)
        elif qp_type == QpType.UD:
            self.bring_up_ud()
        else:
            self.qp = self.create_qp(qp_type=qp_type)

    def create_xrc_srq(self):
        return self.connection.create_srq(pd=self.pd, xrcd=self.xrcd, cq=self.cq,
                                          attr={"max_wr": 16, "max_sge": 1})

    def route_to(self, address):
        return self.path(dgid=gid(address), hop_limit=64)

    def join(self, address, qp_num=PEER_QP, **attr):
        """Takes the QP to RTS."""
        attr = {"ah_attr": self.route_to(address), "path_mtu": 3, "dest_qp_num": qp_num,
                "max_dest_rd_atomic": 4, "max_rd_atomic": 4, "min_rnr_timer": 12, "timeout": 20,
                "retry_cnt": 7, "rnr_retry": 7, "qp_access_flags": Access.REMOTE} | attr
        responder = QpMask.MAX_DEST_RD_ATOMIC | QpMask.MIN_RNR_TIMER
        requester = QpMask.TIMEOUT | QpMask.RETRY_CNT | QpMask.RNR_RETRY | QpMask.MAX_QP_RD_ATOMIC
        if self.type == QpType.UC:
            responder = requester = 0
        self.to_init()
        self.modify(QpMask.AV | QpMask.PATH_MTU | QpMask.DEST_QPN | QpMask.RQ_PSN | responder,
                    QpState.RTR, **attr)
        self.modify(QpMask.SQ_PSN | requester, QpState.RTS, **attr)
        return self

    def receive_into(self, offset, length, srq=None):
        self.connection.post_recv(queue=(srq or self.srq or self.qp).handle,
                                  requests=[{"sg_list": [self.sge(offset, length)]}])

    def failure(self, status):
        """The reason of the next completion, which must have this status."""
        done = self.completion()
        assert done.status == status
        return self.connection.explain(cq=self.cq, wr_id=done.wr_id, status=status,
                                       qp_num=done.qp_num)

    def state(self):
        return self.connection.query_qp(handle=self.qp.handle).qp_state


class Packet(NamedTuple):
    opcode: int
    qp_num: int
    psn: int
    rest: bytes  # the extended headers and the padded payload


class Peer:
    """Speaks IPv4 to one daemon, with a CRC of its own making."""

    def __init__(self, daemon):
        self.address, self.target = free_address(), daemon.roce
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind((self.address, ROCE_PORT))
        self.socket.settimeout(10)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.socket.close()

    def seal(self, packet, identification=0, flags=0x4000):
        """Appends the CRC that it has under an IP header with these fields."""
        size = 8 + len(packet) + 4
        envelope = struct.pack("!8sHHHHBBH4s4sHHHH", b"\xff" * 8, 0x45ff, 20 + size, identification,
                               flags, 0xff, socket.IPPROTO_UDP, 0xffff,
                               socket.inet_aton(self.address), socket.inet_aton(self.target),
                               ROCE_PORT, ROCE_PORT, size, 0xffff)
        return packet + struct.pack("<I", zlib.crc32(envelope + packet[:4] + b"\xff" + packet[5:]))

    def send_bytes(self, datagram):
        self.socket.sendto(datagram, (self.target, ROCE_PORT))

    def send(self, end, opcode, psn, rest=b"", wants_ack=True):
        self.send_bytes(self.seal(build(end.qp.number, opcode, psn, rest, wants_ack)))

    def receive(self):
        datagram = self.socket.recv(8192)
        opcode, qp_num, psn = struct.unpack_from("!B3xII", datagram)
        return Packet(opcode, qp_num, psn & 0xffffff, datagram[12:-4])

    def acknowledgement(self):
        """The PSN and syndrome of the next packet."""
        packet = self.receive()
        assert packet.opcode & 0x1f == ACKNOWLEDGE
        return packet.psn, packet.rest[0]


def build(qp_num, opcode, psn, rest=b"", wants_ack=True, pkey=0xffff, version=0):
    padding = -len(rest) % 4
    return struct.pack("!BBHII", opcode, padding << 4 | version, pkey, qp_num,
                       wants_ack << 31 | psn) + rest + bytes(padding)


def reth(address, rkey, length):
    return struct.pack("!QII", address, rkey, length)


def aeth(syndrome):
    return bytes([syndrome, 0, 0, 0])
