"""Two shared daemons, memory that they reach by address, and a relay that mistreats packets."""

import contextlib
import ctypes
import mmap
import random
import select
import struct
import threading

from harness import Daemon
from harness.network import free_address
from harness.rpc import Connection
from harness.verbs import IOVA, Access, Opcode, WcStatus
from wire import MTU, End, Peer, counters

BATCHES, BATCH_SIZE = 10, 12
SLOT = 40 * MTU
RECEIVED = Opcode.SEND, Opcode.SEND_WITH_IMM, Opcode.RDMA_WRITE_WITH_IMM
ATOMICS = Opcode.ATOMIC_CMP_AND_SWP, Opcode.ATOMIC_FETCH_AND_ADD


@contextlib.contextmanager
def relay(daemons):
    """Gives the address at which each daemon finds the other."""
    chance, stopping = random.Random(1), threading.Event()

    def forward(exits):
        held = {}
        while not stopping.is_set():
            for entry in select.select(exits, [], [], 0.05)[0]:
                datagram, fate = exits[entry].seal(entry.recv(8192)[:-4]), chance.randrange(100)
                if fate < 2:
                    held[entry] = datagram
                elif fate >= 7:
                    for each in filter(None, [datagram, fate < 9 and datagram, held.pop(entry, 0)]):
                        exits[entry].send_bytes(each)

    with Peer(daemons[0]) as one, Peer(daemons[1]) as other:
        thread = threading.Thread(target=forward, args=[{one.socket: other, other.socket: one}])
        thread.start()
        try:
            yield one.address, other.address
        finally:
            stopping.set()
            thread.join()


def end_by_address(connection):
    end = End(connection)
    end.memory = mmap.mmap(-1, (BATCH_SIZE + 1) * SLOT, mmap.MAP_PRIVATE)
    with open("/proc/self/mem", "r+b", buffering=0) as file:
        connection.share_address_space(fd=file.fileno())
    end.mr = connection.reg_range(pd=end.pd, length=len(end.memory), iova=IOVA, access=Access.ALL,
                                  address=ctypes.addressof(ctypes.c_char.from_buffer(end.memory)))
    return end


def run_batch(near, far, chance, word):
    """Each request has a slot. The first is for the word of the atomics, whose value it returns."""
    expected = []
    for offset in range(SLOT, (BATCH_SIZE + 1) * SLOT, SLOT):
        opcode = chance.randrange(Opcode.ATOMIC_FETCH_AND_ADD + 1)
        data = chance.randbytes(chance.choice([1, MTU, 3 * MTU, 30 * MTU]) + chance.randint(-1, 1))
        fields = {"remote_addr": IOVA + offset}
        if opcode in ATOMICS:
            data = struct.pack("Q", word)
            fields = {"remote_addr": IOVA, "swap": word + 1,
                      "compare_add": word if opcode == Opcode.ATOMIC_CMP_AND_SWP else 1}
            word += 1
        else:
            (far if opcode == Opcode.RDMA_READ else near).memory[offset:offset + len(data)] = data
        if opcode in RECEIVED:
            far.receive_into(offset, SLOT)
        near.post_send(opcode, near.sge(offset, len(data)), wr_id=offset, rkey=far.mr.rkey,
                       **fields)
        expected.append((opcode, offset, data))
    for opcode, offset, data in expected:
        done = near.completion()
        assert (done.status, done.wr_id) == (WcStatus.SUCCESS, offset)
        for end in [near] if opcode in ATOMICS else [near, far]:
            assert end.memory[offset:offset + len(data)] == data
        if opcode in RECEIVED:
            done = far.completion()
            assert (done.status, done.byte_len) == (WcStatus.SUCCESS, len(data))
    assert struct.unpack_from("Q", far.memory) == (word,)
    return word


def test_nothing_is_lost_or_repeated():
    with Daemon(roce=free_address()) as one, Daemon(roce=free_address()) as other, \
            relay([one, other]) as addresses, \
            Connection(one.socket) as first, Connection(other.socket) as second:
        near, far = end_by_address(first), end_by_address(second)
        near.join(addresses[0], far.qp.number, sq_psn=0xffffe0, timeout=14)
        far.join(addresses[1], near.qp.number, rq_psn=0xffffe0)
        chance, word = random.Random(2), 0
        for _ in range(BATCHES):
            word = run_batch(near, far, chance, word)
        assert not second.poll_cq(cq=far.cq, count=1).completions
        assert counters(one)["retransmissions"] > 0 and counters(other)["duplicates"] > 0
        assert counters(one)["bad_crcs"] == counters(other)["bad_crcs"] == 0
