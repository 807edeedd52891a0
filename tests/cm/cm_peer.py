"""The other end of a RoCE device's connection manager, message by message."""

import ipaddress
import socket
import struct
import zlib

from harness.network import ROCE_PORT, free_address
from harness.process import DEADLINE

REQ, MRA, REJ, REP, RTU, DREQ, DREP, SIDR_REQ, SIDR_REP = range(0x10, 0x19)
PEER_ID, PEER_QP, PEER_PSN, PEER_PORT = 0x11223344, 0x556677, 0x8899aa, 40000
TRANSACTION = 0x0102030405060708

IP_MTU_DISCOVER, IP_PMTUDISC_DO = 10, 2


def words(*numbers):
    return struct.pack(f"!{len(numbers)}I", *numbers)


def number(body, offset, size=4):
    return int.from_bytes(body[offset:offset + size], "big")


def gid(address):
    return ipaddress.ip_address(f"::ffff:{address}").packed


def ip_header(source, port, destination):
    return struct.pack("!BBH12x4s12x4s", 0, 0x40, port, socket.inet_aton(source),
                       socket.inet_aton(destination))


class Peer:
    """It speaks to the device at `target`. A body is what follows the header of a MAD."""

    def __init__(self, target):
        self.address, self.target = free_address(), target
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO)
        self.socket.bind((self.address, ROCE_PORT))
        self.socket.settimeout(DEADLINE)
        self.transaction = None  # of the latest message that came
        self._seen = set()

    def send_mad(self, mad):
        packet = struct.pack("!BBHIIII", 0x64, 0, 0xffff, 1, 0, 0x80010000, 1) + mad
        size = len(packet) + 12
        masked = struct.pack("!8sBBHHHBBH4s4sHHHH", b"\xff" * 8, 0x45, 0xff, size + 20, 0, 0x4000,
                             0xff, 17, 0xffff, socket.inet_aton(self.address),
                             socket.inet_aton(self.target), ROCE_PORT, ROCE_PORT, size, 0xffff)
        crc = zlib.crc32(masked + packet[:4] + b"\xff" + packet[5:])
        self.socket.sendto(packet + struct.pack("<I", crc), (self.target, ROCE_PORT))

    def send(self, kind, body):
        self.send_mad(struct.pack("!4B4xQH6x232s", 1, 7, 2, 3, TRANSACTION, kind, body))

    def expect(self, kind):
        """Gives the body. Passes over repeats of other messages that it has seen."""
        while True:
            mad = self.socket.recv(4096)[20:-4]
            if number(mad, 16, 2) == kind or mad not in self._seen:
                break
        self._seen.add(mad)
        assert (len(mad), mad[:4], number(mad, 16, 2)) == (256, b"\1\7\2\3", kind)
        self.transaction = number(mad, 8, 8)
        return mad[24:]

    def request(self, port, *, local_id=PEER_ID, mtu=3, transport=0, space=0x106, source=None):
        """The body of a REQ."""
        return (struct.pack("!I4xQ8s8x", local_id, space << 16 | port, b"the guid")
                + words(PEER_QP << 8 | 2, 200, 20 << 3 | transport << 1,
                        PEER_PSN << 8 | 20 << 3 | 6)
                + struct.pack("!HBBHH", 0xffff, mtu << 4 | 5, 0xf0, 0xffff, 0xffff)
                + gid(self.address) + gid(self.target) + bytes([0, 0, 0, 0, 32, 64, 0, 19 << 3])
                + bytes(44) + ip_header(source or self.address, PEER_PORT, self.target) + b"hello")

    def lookup(self, port):
        """The body of a SIDR_REQ."""
        return (struct.pack("!IH2xQ", PEER_ID, 0xffff, 0x111 << 16 | port)
                + ip_header(self.address, PEER_PORT, self.target))


def reply(remote_id):
    """The body of a REP."""
    return words(PEER_ID, remote_id, 0, PEER_QP << 8, 0, PEER_PSN << 8) + bytes([3, 4, 0, 5 << 5])
