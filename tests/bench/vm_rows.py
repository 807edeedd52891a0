"""The rows that are measured against rxe, inside the virtual machine."""

from typing import Iterator, Sequence

from bench.programs import (both, daemon, figures_of, measure, perftest_bandwidth,
                            perftest_latency, program, through)
from bench.results import Figures, Result, in_turns, latency, rate
from harness import Daemon

SIZE = 64 * 1024
GID_INDEX = 1


def soft_against_rxe(server: Daemon) -> Iterator[Result]:
    rxe, soft = ("-d", "rxe0", "-x", GID_INDEX), ("-d", "soft0")
    direct, dropin = both([]), both(through(server))
    copy, echo, rxe_rate, soft_rate, rxe_time, soft_time = in_turns(
        lambda: measure(None, "memcpy", SIZE),
        lambda: measure(None, "socket-echo", 0, 1),
        lambda: perftest_bandwidth(direct, "ib_write_bw", *rxe, "-s", SIZE, "-n", 1000),
        lambda: perftest_bandwidth(dropin, "ib_write_bw", *soft, "-s", SIZE, "-n", 5000),
        lambda: perftest_latency(direct, "ib_send_lat", *rxe, "-n", 2000),
        lambda: perftest_latency(dropin, "ib_send_lat", *soft, "-n", 2000))
    yield rate("VM: ib_write_bw on soft0, 64 KiB", soft_rate, "rxe", rxe_rate, 10, SIZE)
    yield latency("VM: ib_send_lat on soft0", soft_time, "rxe", rxe_time, 0.5)
    # What bounds the two above on an emulated processor.
    yield rate("VM: ib_write_bw on soft0, 64 KiB", soft_rate, "memcpy", copy, 0.9, SIZE)
    yield latency("VM: ib_send_lat on soft0", soft_time, "socket echo", echo, 1)


def loopback(prefix: Sequence[str], size: int, depth: int) -> Figures:
    return figures_of([*prefix, program("tests/bench/bench-loopback"), "rxe0", GID_INDEX, size,
                       depth])


def loopback_through_daemon(size: int, depth: int) -> Figures:
    # A new daemon each time, since the emulator runs one process up to twice as fast as the next.
    with daemon() as server:
        return loopback(through(server), size, depth)


def rxe_through_daemon() -> Iterator[Result]:
    direct_rate, own_rate, direct_time, own_time = in_turns(
        lambda: loopback([], SIZE, 16), lambda: loopback_through_daemon(SIZE, 16),
        lambda: loopback([], 8, 1), lambda: loopback_through_daemon(8, 1), repeats=7)
    yield rate("VM: rxe through verbsd, 64 KiB writes", own_rate, "rxe", direct_rate, 0.9, SIZE)
    yield latency("VM: rxe through verbsd, 8-byte write", own_time, "rxe", direct_time, 1.25)


def rows() -> Iterator[Result]:
    with daemon() as server:
        yield from soft_against_rxe(server)
    yield from rxe_through_daemon()
