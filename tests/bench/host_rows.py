"""The rows that are measured on this machine."""

import os
import time
from typing import Callable, Iterator

from bench.programs import (both, daemon, figures_of, measure, paused, perftest_bandwidth,
                            perftest_latency, private_bytes, program, status_sum, through)
from bench.results import Figures, Result, in_turns, latency, rate
from harness import Daemon
from harness.card import CARD, CardDaemon
from harness.rpc import Connection
from harness.verbs import Endpoint

KIB, MIB, GIB = 2**10, 2**20, 2**30
CPUS = sorted(os.sched_getaffinity(0))[:2]
CLIENTS, IDLE_QPS, IDLE_SECONDS = 1000, 10000, 5
PIPELINE = 128
COMMAND_MS, COMMAND_ROUNDS = 20, 20


def on(*cpus: int) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cpus))]


def requests() -> Iterator[Result]:
    with daemon(on(CPUS[1])) as server:
        echo, single, pipelined = in_turns(
            lambda: measure(None, "socket-echo", *CPUS),
            lambda: measure(server, "requests", CPUS[0]),
            lambda: measure(server, "pipelined-requests", CPUS[0], 256))
    yield latency("Create or destroy, one at a time", single, "socket echo", echo, 1.2)
    yield rate("Create or destroy, pipelined", pipelined, "one at a time", single, 10)


def writes() -> Iterator[Result]:
    with daemon() as server:
        echo, single, pipelined, copy, large = in_turns(
            lambda: measure(None, "shared-echo", *CPUS),
            lambda: measure(server, "writes", 8, 1),
            lambda: measure(server, "writes", 8, PIPELINE),
            lambda: measure(None, "memcpy", MIB),
            lambda: measure(server, "writes", MIB, 8), repeats=9)
    yield latency("8-byte write, post to completion", single, "shared-memory echo", echo, 4)
    yield rate("8-byte writes, pipelined", pipelined, "shared-memory echo", echo, 1)
    yield rate("1 MiB writes", large, "memcpy", copy, 0.9, MIB)


def memory() -> Iterator[Result]:
    """Unmodified programs, by each way in which the daemon reaches their memory."""
    def stream(server: Daemon, *options: str) -> Figures:
        return perftest_bandwidth(both(through(server, *options)), "ib_write_bw", "-s", MIB,
                                  "-n", 3000)

    def registration(server: Daemon, *options: str) -> Figures:
        return figures_of([*through(server, *options), program("tests/bench/bench-loopback"),
                           "soft0", 0, 256 * MIB, 0])

    with daemon() as private, daemon(private=False) as shared:
        tcp, on_loop, on_workers, moved, by_address, moving = in_turns(
            lambda: measure(None, "tcp-stream", MIB),
            lambda: stream(private), lambda: stream(shared), lambda: stream(private, "--zero-copy"),
            lambda: registration(private), lambda: registration(private, "--zero-copy"))
    for how, own in ("private", on_loop), ("shared daemon", on_workers), ("--zero-copy", moved):
        yield rate(f"ib_write_bw, 1 MiB, {how}", own, "TCP on loopback", tcp, 1, MIB)
    yield Result("ibv_reg_mr, 256 MiB", "ms", by_address["median"] / 1e6, 1,
                 p99=by_address["p99"] / 1e6)
    yield latency("ibv_reg_mr, 256 MiB", by_address, "--zero-copy", moving, 1)


def pingpong() -> Iterator[Result]:
    for cpus, where in ((CPUS, "two cores"), (CPUS[:1], "one core")):
        count = 10000 if len(cpus) > 1 else 1000  # there a message may take a whole time slice
        for tool in ("ib_send_lat", "ib_write_lat"):
            with daemon(on(*cpus)) as server:
                ends = both([*on(*cpus), *through(server)])
                echo, own = in_turns(lambda: measure(None, "socket-echo", *CPUS),
                                     lambda: perftest_latency(ends, tool, "-n", count))
            yield latency(f"{tool}, {where}, one way", own, "socket echo", echo, 1)
            yield Result(f"{tool}, {where}, 99th percentile", "us", own["p99"] / 1e3, 5,
                         baseline_name="socket echo", baseline=echo["median"] / 1e3)


def crowd() -> Iterator[Result]:
    with daemon() as empty, daemon() as full, paused(full, "crowd", CLIENTS, IDLE_QPS):
        alone, beside = in_turns(lambda: measure(empty, "writes", 8, PIPELINE),
                                 lambda: measure(full, "writes", 8, PIPELINE), repeats=9)
        time.sleep(1)
        before = status_sum(full, "ctxt_switches", "task/*/status")
        time.sleep(IDLE_SECONDS)
        wakeups = status_sum(full, "ctxt_switches", "task/*/status") - before
    yield rate("One QP beside 10,000 idle QPs, 1,000 clients", beside, "alone", alone, 0.9)
    yield Result(f"Idle for {IDLE_SECONDS} s, 1,000 clients with armed CQs", "wake-ups", wakeups, 0)


def create_and_cascade(objects: int) -> Figures:
    with daemon() as server, paused(server, "cascade", objects) as client:
        before = private_bytes(server)
        client.resume()
        grown = private_bytes(server) - before
        figures = client.resume()
    return {"seconds": (figures["create"] + figures["cascade"]) / 1e9, "bytes": grown}


def scale() -> Iterator[Result]:
    small, large = in_turns(lambda: create_and_cascade(10**5), lambda: create_and_cascade(10**6))
    work = "Create and cascade 1,000,000 PDs"
    yield Result(f"{work}: time", "s", large["seconds"], 11, False, "100,000", small["seconds"])
    yield Result(f"{work}: memory", "MiB", large["bytes"] / MIB, 11, False, "100,000",
                 small["bytes"] / MIB)
    yield Result("Daemon memory per PD", "bytes", large["bytes"] / 10**6, 256)
    with daemon() as server, paused(server, "crowd", 1, 0):
        before = private_bytes(server)
        with paused(server, "crowd", CLIENTS, 0):
            grown = private_bytes(server) - before
    yield Result("Daemon memory per idle client", "KiB", grown / CLIENTS / KIB, 16)


def beside(server: Daemon, what: str, load: Callable[[], object]) -> Result:
    with paused(server, "bystander") as bystander:
        load()
        figures = bystander.resume()
    return Result(f"A request during {what}, 99th percentile", "ms", figures["p99"] / 1e6, 5,
                  worst=figures["max"] / 1e6)


def fairness() -> Iterator[Result]:
    with daemon() as server:
        with paused(server, "cascade", 10**6) as client:
            client.resume()
            yield beside(server, "that cascade", client.resume)
        with paused(server, "registration", 4 * GIB) as client:
            yield beside(server, "a 4 GiB registration", client.resume)
        yield beside(server, "1 GiB transfers", lambda: measure(server, "writes", GIB, 1))


def use_firmware(server: Daemon) -> None:
    with Connection(server.socket) as connection:
        for _ in range(COMMAND_ROUNDS):
            end = Endpoint(connection, CARD)
            end.to_init()
            connection.query_qp(handle=end.qp.handle)
            connection.destroy(handle=end.context)


def firmware() -> Iterator[Result]:
    """On the simulated card."""
    server = CardDaemon(variant="release")
    with server:
        for call in ("create_cq", "create_qp", "modify_qp", "query_qp", "destroy_qp", "destroy_cq"):
            server.slow(call, COMMAND_MS)
        yield beside(server, f"a card's {COMMAND_MS} ms commands", lambda: use_firmware(server))


GROUPS = {group.__name__: group
          for group in (requests, writes, memory, pingpong, crowd, scale, fairness, firmware)}
