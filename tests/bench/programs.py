"""Starts the daemon and the measuring programs."""

import contextlib
import re
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from bench.results import Figures
from harness import Daemon, build_path, wait_until

TIMEOUT = 300
CALIBRATION_TRIES = 5
CONFIG = """
[daemon]
log_level = warning
[ceilings]
pds = 2000000
[quota]
pds = 2000000
"""


def daemon(wrapper: Sequence[str] = (), private: bool = True, roce: str | None = None) -> Daemon:
    return Daemon(CONFIG, variant="release", wrapper=wrapper, roce=roce,
                  arguments=["--private"] if private else [])


def program(name: str) -> str:
    return str(build_path(name, "release"))


def parse(lines: Sequence[str]) -> Figures:
    return {name: float(value) for name, value in map(str.split, lines)}


def figures_of(command: Sequence[object], env: Mapping[str, str] | None = None) -> Figures:
    output = subprocess.check_output(list(map(str, command)), env=env, text=True, timeout=TIMEOUT)
    return parse(output.splitlines())


def measure(server: Daemon | None, *arguments: object) -> Figures:
    return figures_of([program("tests/bench/bench-measure"), *arguments],
                      server.env if server else None)


class Paused:
    """A measure that stops at "ready", so that something else can be done meanwhile."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        self.input, self.output = process.stdin, process.stdout
        self.figures: Figures = {}
        self._read_to_pause()

    def resume(self) -> Figures:
        """Runs it to its next pause, or its end."""
        self.input.write("\n")
        self.input.flush()
        self._read_to_pause()
        return self.figures

    def _read_to_pause(self) -> None:
        for line in self.output:
            if line.startswith("ready"):
                return
            self.figures.update(parse([line]))


@contextlib.contextmanager
def paused(server: Daemon, *arguments: object) -> Iterator[Paused]:
    command = [program("tests/bench/bench-measure"), *map(str, arguments)]
    with subprocess.Popen(command, env=server.env, text=True, stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE) as process:
        yield Paused(process)
        assert process.stdin
        process.stdin.close()
        assert process.wait(TIMEOUT) == 0, f"{command} failed"


def through(server: Daemon, *options: str) -> list[str]:
    """What to put before a command for it to use the drop-in."""
    return [program("client/cli/verbsctl"), "--socket", str(server.socket), "run", *options, "--"]


@dataclass
class Ends:
    """What goes before a program's server and before its client, and the server's address."""

    server: Sequence[str]
    client: Sequence[str]
    address: str = "127.0.0.1"


def both(prefix: Sequence[str]) -> Ends:
    return Ends(prefix, prefix)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(pid: int, port: int) -> bool:
    tables = "".join(path.read_text() for path in Path(f"/proc/{pid}/net").glob("tcp*"))
    return re.search(rf":{port:04X} \S+ 0A ", tables) is not None


def run_both_ends(ends: Ends, tool: str, *options: object) -> str:
    port = free_port()
    command = [tool, "-F", "-p", str(port), *map(str, options)]
    with subprocess.Popen([*ends.server, *command], stdout=subprocess.DEVNULL,
                          stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(server.pid, port), f"{tool} to listen")
            client = subprocess.run([*ends.client, *command, ends.address], text=True,
                                    timeout=TIMEOUT, stdout=subprocess.PIPE,
                                    stderr=subprocess.STDOUT)
            server.wait(TIMEOUT)
        finally:
            server.terminate()
    return client.stdout


def perftest(ends: Ends, tool: str, *options: object) -> list[float]:
    """The client's row of results. A run in which perftest cannot calibrate its clock has none."""
    for _ in range(CALIBRATION_TRIES):
        output = run_both_ends(ends, tool, *options)
        if "Correlation coefficient" not in output:
            break
    rows = re.findall(r"^ *\d+\s+\d+\s+\d+\.\d.*$", output, re.MULTILINE)
    assert rows, f"{tool} gave no result:\n{output}"
    return [float(cell) for cell in rows[-1].split()]


def perftest_latency(ends: Ends, tool: str, *options: object) -> Figures:
    """One way."""
    row = perftest(ends, tool, *options)
    return {"median": row[4] * 1e3, "p99": row[7] * 1e3}


def perftest_bandwidth(ends: Ends, tool: str, *options: object) -> Figures:
    """As the mean time per message, which is all that perftest tells."""
    row = perftest(ends, tool, *options)
    return {"median": row[0] / (row[3] * 2**20) * 1e9}


def status_sum(server: Daemon, field: str, pattern: str = "status") -> int:
    """A field of the daemon's status in /proc; of all its threads with "task/*/status"."""
    texts = (path.read_text() for path in Path(f"/proc/{server.pid}").glob(pattern))
    return sum(int(value) for text in texts for value in re.findall(rf"{field}:\s+(\d+)", text))


def private_bytes(server: Daemon) -> int:
    """Resident memory that is not shared with a client or a file."""
    text = Path(f"/proc/{server.pid}/smaps_rollup").read_text()
    return int(re.findall(r"Anonymous:\s+(\d+)", text)[0]) * 1024
