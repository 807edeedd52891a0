"""The programs of tests/load, and what the daemon holds while they run."""

import contextlib
import re
import subprocess
from pathlib import Path
from typing import Any, Iterator

from .build import build_path
from .daemon import Daemon
from .process import DEADLINE, wait_until


class Load:
    def __init__(self, process: Any) -> None:
        self.process = process

    def ask(self) -> int:
        """How much it has done. Some modes do another round first."""
        self.process.stdin.write(b"\n")
        answer = self.process.stdout.readline()
        assert answer, "the client failed"
        return int(answer)

    def advance(self, steps: int = 10, timeout: float = DEADLINE) -> None:
        goal = self.ask() + steps
        wait_until(lambda: self.ask() >= goal, "the client to make progress", timeout)


@contextlib.contextmanager
def load(socket: Any, mode: str, count: int = 0) -> Iterator[Load]:
    """On leaving, the program must end without having met a failure or a wrong byte."""
    command = [str(build_path("tests/load/load", "release")), mode, str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0,
                          env={"VERBSD_SOCKET": str(socket)}) as process:
        try:
            yield Load(process)
            process.communicate(timeout=DEADLINE)
            assert process.returncode == 0, "the client failed"
        finally:
            process.kill()


def memory_kib(daemon: Daemon, field: str) -> int:
    """A field of /proc/PID/status, such as VmRSS."""
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(re.findall(rf"^{field}:\s*(\d+) kB", status, re.MULTILINE)[0])


def holdings(daemon: Daemon) -> tuple[int, int]:
    return daemon.descriptors(), daemon.memfd_mappings()


def await_holdings(daemon: Daemon, expected: tuple[int, int]) -> None:
    with contextlib.suppress(AssertionError):
        wait_until(lambda: holdings(daemon) == expected)
    assert holdings(daemon) == expected, "descriptors or mappings were left behind"
