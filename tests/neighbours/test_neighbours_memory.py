"""A client that misuses shared memory harms nobody else."""

import errno
import mmap
import os
import random
import resource
import struct

from busy_daemon import busy_daemon

from harness import wait_until
from harness.load import memory_kib
from harness.rpc import refused
from harness.verbs import (IOVA, PAGE, Buffer, Endpoint, Opcode, QpState, SendFlag, WcStatus,
                           share_sparse)

MIB, GIB = 1 << 20, 1 << 30

# From proto/ring.h.
HEADER, KICKS, CONSUMED, STAMP = 384, 256, 128, 1 << 31


def connect_to_itself(end):
    end.modify(0, QpState.RESET)
    end.connect(end)


def write_to_itself(end, offset, length):
    """Copies the region's start to `offset`."""
    end.post_send(Opcode.RDMA_WRITE, end.sge(0, length), remote_addr=IOVA + offset,
                  rkey=end.mr.rkey)


class Rings:
    """A QP and its CQ on rings. Its region is the second of three pages; the others are guards."""

    DEPTH, STRIDE = 1024, 128
    PLACES = SEND, RECEIVE, COMPLETION = 256 << 10, 512 << 10, 768 << 10

    def __init__(self, here):
        self.end = end = Endpoint(here.bad())
        self.buffer = Buffer(end.connection, MIB)
        self.memory = self.buffer.memory
        self.doorbell = os.eventfd(0)
        here.bad_resources.callback(os.close, self.doorbell)
        end.connection.attach_wake_page(fd=self.doorbell, **self.buffer.extent())
        end.buffer = Buffer(end.connection, 3 * PAGE)
        end.buffer.memory[:] = b"G" * PAGE + bytes(PAGE) + b"G" * PAGE
        end.mr = end.register(end.buffer.extent(PAGE, PAGE))
        end.cq = end.connection.create_cq(context=end.context, cqe=self.DEPTH,
                                          ring=self.place(self.COMPLETION)).handle
        end.qp = end.create_qp(
            send_ring=self.place(self.SEND), recv_ring=self.place(self.RECEIVE),
            cap={"max_send_wr": self.DEPTH, "max_recv_wr": self.DEPTH, "max_send_sge": 2,
                 "max_recv_sge": 2, "max_inline_data": 64})
        connect_to_itself(end)

    def place(self, offset):
        return {"buffer": self.buffer.handle, "offset": offset, "entries": self.DEPTH,
                "stride": self.STRIDE}

    def fill(self):
        """Publishes a queue's worth of good receives and sends."""
        end, sge = self.end, struct.pack("<QII", IOVA, PAGE, self.end.mr.lkey)
        for ring in self.RECEIVE, self.SEND:
            (first,) = struct.unpack_from("<I", self.memory, ring + CONSUMED)
            for index in range(first, first + self.DEPTH):
                entry = struct.pack("<IBBHQ", index % STAMP | STAMP,
                                    Opcode.SEND if index % 2 else Opcode.RDMA_WRITE,
                                    SendFlag.SIGNALED, 1, index)
                if ring == self.SEND:
                    entry += struct.pack("<8xQI28x", IOVA, end.mr.rkey)
                at = ring + HEADER + index % self.DEPTH * self.STRIDE
                self.memory[at:at + len(entry + sge)] = entry + sge

    def kick(self):
        self.memory[KICKS:KICKS + 2048] = struct.pack("<Q", self.end.qp.handle) * 256
        os.eventfd_write(self.doorbell, 1)

    def set_in_every_entry(self, ring, offset, values):
        start = ring + HEADER + offset
        self.memory[start:start + self.DEPTH * self.STRIDE:self.STRIDE] = values

    def use(self):
        (account,) = self.end.connection.listing("accounts")
        return account.devices[0]

    def assert_guards_intact(self):
        memory = self.end.buffer.memory
        assert memory[:PAGE] == memory[2 * PAGE:] == b"G" * PAGE


def test_ring_entries_rewritten_while_they_are_read():
    chance = random.Random(1)
    # Of a send: opcode, flags, count, remote address, and the SGE's address, length and key.
    fields = [(Rings.SEND, offset) for offset in (4, 5, 6, 7, 24, 25, 64, 65, 72, 73, 75, 76)]
    fields += [(Rings.RECEIVE, offset) for offset in (6, 7, 16, 17, 24, 27)]
    with busy_daemon() as here:
        for ring, offset in fields:
            rings = Rings(here)
            rings.fill()
            good = rings.memory[ring + HEADER + offset:][:Rings.DEPTH * Rings.STRIDE:Rings.STRIDE]
            bad = chance.randbytes(Rings.DEPTH)
            rings.kick()
            for _ in range(300):
                rings.set_in_every_entry(ring, offset, good)
                rings.set_in_every_entry(ring, offset, bad)
            rings.kick()
            sends = rings.use().sends
            rings.assert_guards_intact()
        # Once more with the bad values left in place, so that some surely fail.
        rings = Rings(here)
        rings.fill()
        rings.set_in_every_entry(Rings.SEND, 7, b"\xff" * Rings.DEPTH)
        failures = rings.use().failures
        rings.kick()
        wait_until(lambda: rings.use().failures > failures)
        assert sends > Rings.DEPTH
        here.assert_others_are_served()


def test_headers_and_the_wake_page_rewritten_while_they_are_read():
    chance = random.Random(2)
    with busy_daemon() as here:
        rings = Rings(here)
        handles = [0, rings.end.qp.handle, rings.end.cq, rings.end.pd, rings.buffer.handle]
        rings.fill()
        rings.kick()
        wait_until(lambda: rings.use().receives)
        for step in range(1000):
            for ring in Rings.PLACES:
                rings.memory[ring:ring + HEADER] = chance.randbytes(HEADER)
            kicks = chance.choices([*handles, chance.getrandbits(64)], k=256)
            rings.memory[:KICKS + 2048] = chance.randbytes(KICKS) + struct.pack("<256Q", *kicks)
            os.eventfd_write(rings.doorbell, 1)
            if step % 100 == 0:
                connect_to_itself(rings.end)
                rings.fill()
                here.good.advance(1)
        rings.assert_guards_intact()
        here.assert_others_are_served()


def test_holes_punched_in_a_buffer_and_its_rings():
    size = 4 * MIB
    with busy_daemon() as here:
        rings, end = Rings(here), Endpoint(here.bad())
        end.buffer = Buffer(end.connection, 2 * size)
        connect_to_itself(end)
        for _ in range(20):
            rings.fill()
            rings.kick()
            write_to_itself(end, size, size)
            for memory in rings.memory, end.buffer.memory:
                memory.madvise(mmap.MADV_REMOVE)
            assert end.completion().status == WcStatus.SUCCESS
        here.assert_others_are_served()
        # The daemon still has the same pages as the client.
        end.buffer.memory[:5] = b"again"
        write_to_itself(end, size, 5)
        assert end.completion().status == WcStatus.SUCCESS
        assert end.buffer.memory[size:size + 6] == b"again\0"


def test_pages_faulted_in_over_and_over_stay_within_the_quota():
    size = 16 * MIB
    with busy_daemon(f"registered_bytes = {size}") as here:
        end = Endpoint(here.bad())
        connect_to_itself(end)
        # The good client goes on touching its own few megabytes.
        allowed = memory_kib(here.daemon, "RssShmem") + (size + 4 * MIB) // 1024
        sparse = share_sparse(end.connection, 1 << 40)
        for step in range(8):
            end.mr = end.register({"buffer": sparse, "offset": step * GIB, "length": size})
            with refused(errno.EDQUOT, "'registered_bytes'"):
                end.register({"buffer": sparse, "offset": size, "length": PAGE})
            write_to_itself(end, size // 2, size // 2)
            assert end.completion().status == WcStatus.SUCCESS
            wait_until(lambda: size // 1024 <= memory_kib(here.daemon, "RssShmem") <= allowed)
            end.connection.destroy(handle=end.mr.handle)
            here.good.advance(1)
        here.assert_others_are_served()


def test_small_regions_do_not_keep_large_mappings():
    with busy_daemon() as here:
        end = Endpoint(here.bad())
        before = memory_kib(here.daemon, "VmSize")
        sparse = share_sparse(end.connection, 1 << 50)
        for step in range(16):
            place = {"buffer": sparse, "offset": step << 40}
            large = end.register(place | {"length": 8 * GIB})
            end.register(place | {"length": 1})
            end.connection.destroy(handle=large.handle)
        wait_until(lambda: (memory_kib(here.daemon, "VmSize") - before) * 1024 < 8 * GIB)
        here.assert_others_are_served()


def test_address_space_counts_as_mappings():
    with busy_daemon("mappings = 8") as here:
        end = Endpoint(here.bad())
        sparse = share_sparse(end.connection, 1 << 40)
        with refused(errno.EDQUOT, "'mappings'", "9 more"):
            end.register({"buffer": sparse, "offset": 0, "length": 8 * GIB})
        end.register({"buffer": sparse, "offset": 0, "length": 7 * GIB})


def test_a_user_out_of_mappings():
    with busy_daemon() as here:
        end = Endpoint(here.bad())
        scattered = [end.buffer.extent(0, PAGE)] * 1024
        with refused(errno.EDQUOT, "'mappings' of tenant bad"):
            for _ in range(16):
                end.register(*scattered)
        here.assert_others_are_served()


def test_the_daemon_out_of_address_space():
    with busy_daemon() as here:
        end = Endpoint(here.bad())
        extent = {"buffer": share_sparse(end.connection, 1 << 40), "offset": 0, "length": 4 * GIB}
        limits = resource.prlimit(here.daemon.pid, resource.RLIMIT_AS)
        cap = memory_kib(here.daemon, "VmSize") * 1024 + 2 * GIB
        resource.prlimit(here.daemon.pid, resource.RLIMIT_AS, (cap, limits[1]))
        for _ in range(10):
            with refused(errno.ENOMEM, "could not map"):
                end.register(extent)
        assert end.connection.usage()["mappings"].used == 0
        here.assert_others_are_served()
        resource.prlimit(here.daemon.pid, resource.RLIMIT_AS, limits)
        end.register(extent)
