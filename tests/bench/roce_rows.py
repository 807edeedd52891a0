"""The rows of roce0, between two network namespaces."""

import contextlib
from dataclasses import dataclass
from typing import Iterator

from bench.programs import (Ends, both, daemon, figures_of, paused, perftest_bandwidth,
                            perftest_latency, private_bytes, program, through)
from bench.results import Figures, Result, in_turns, latency, rate
from harness import Daemon
from harness.network import ROCE, Host, network

KIB, MIB = 2**10, 2**20
LARGE_MTU, ETHERNET_MTU = 4200, 1500  # for RoCE's 4,096 and 1,024 bytes
IDLE_QPS = 10000
ON_ROCE = ("-d", ROCE, "-x", 1)


@dataclass
class Link:
    client: Host
    server: Host
    client_daemon: Daemon
    server_daemon: Daemon

    def ends(self, *options: str) -> Ends:
        return Ends([*self.server.prefix, *through(self.server_daemon, *options)],
                    [*self.client.prefix, *through(self.client_daemon, *options)],
                    self.server.address)

    def tcp(self, *arguments: object) -> Figures:
        return figures_of([*self.client.prefix, program("tests/bench/bench-measure"),
                           "-n", f"/proc/{self.server_daemon.pid}/ns/net", "-a",
                           self.server.address, *arguments])


@contextlib.contextmanager
def linked(mtu: int) -> Iterator[Link]:
    with (network(mtu=mtu) as (client, server),
          daemon(client.prefix, roce=client.address) as client_daemon,
          daemon(server.prefix, roce=server.address) as server_daemon):
        yield Link(client, server, client_daemon, server_daemon)


def writes() -> Iterator[Result]:
    def stream(ends: Ends) -> Figures:
        return perftest_bandwidth(ends, "ib_write_bw", *ON_ROCE, "-s", MIB, "-n", 1000)

    for mtu in LARGE_MTU, ETHERNET_MTU:
        with linked(mtu) as link:
            tcp, by_address, moved = in_turns(lambda: link.tcp("tcp-stream", MIB),
                                              lambda: stream(link.ends()),
                                              lambda: stream(link.ends("--zero-copy")))
        for how, own in ("by address", by_address), ("--zero-copy", moved):
            yield rate(f"roce0: ib_write_bw, 1 MiB, MTU {mtu}, {how}", own, "TCP", tcp, 0.7, MIB)


def pingpong() -> Iterator[Result]:
    with linked(LARGE_MTU) as link:
        tcp, own = in_turns(
            lambda: link.tcp("tcp-pingpong"),
            lambda: perftest_latency(link.ends(), "ib_send_lat", *ON_ROCE, "-n", 5000))
    yield latency("roce0: ib_send_lat, one way", own, "TCP", tcp, 3)


def memory() -> Iterator[Result]:
    with linked(LARGE_MTU) as link, paused(link.client_daemon, "-d", ROCE, "crowd", 1, 2):
        before = private_bytes(link.client_daemon)
        with paused(link.client_daemon, "-d", ROCE, "crowd", 1, IDLE_QPS):
            grown = private_bytes(link.client_daemon) - before
    yield Result("roce0: daemon memory per idle connected QP", "KiB", grown / IDLE_QPS / KIB, 2)


def against_rxe() -> Iterator[Result]:
    """Inside the virtual machine."""
    def stream(ends: Ends, device: str) -> Figures:
        return perftest_bandwidth(ends, "ib_write_bw", "-d", device, "-x", 1, "-s", MIB, "-n", 100)

    with linked(LARGE_MTU) as link:
        rxe, tcp, by_address, moved = in_turns(lambda: stream(both([]), "rxe0"),
                                               lambda: link.tcp("tcp-stream", MIB),
                                               lambda: stream(link.ends(), ROCE),
                                               lambda: stream(link.ends("--zero-copy"), ROCE))
    for how, own in ("by address", by_address), ("--zero-copy", moved):
        work = f"VM: ib_write_bw on roce0, 1 MiB, {how}"
        yield rate(work, own, "rxe", rxe, 2, MIB)
        yield rate(work, own, "TCP", tcp, 0.7, MIB)


GROUPS = {f"roce-{group.__name__}": group for group in (writes, pingpong, memory)}
