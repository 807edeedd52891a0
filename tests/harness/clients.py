"""Users, tenants and client processes, for the suites that use harness.rpc."""

import contextlib
import os
import signal
from typing import Any, Callable, Iterator

from .daemon import Daemon
from .process import wait_until
from .rpc import Connection, User

ALICE, BOB = User(61001, 61001), User(61002, 61002)
OPEN_TO_ALL = "[access]\nusers = *\n"
HOSTILE_NAME = b'\x1b[2J"\n\xff\\%n\xc2\x9b'


def tenant_section(name: str, settings: str = "") -> str:
    return f"[tenant {name}]\nsocket = {{folder}}/{name}/verbsd.sock\n{settings}\n"


def tenant_socket(daemon: Daemon, name: str) -> Any:
    path = daemon.folder / name / "verbsd.sock"
    wait_until(path.exists, f"the socket of tenant {name}")
    return path


def await_alone(observer: Connection) -> None:
    """Waits until every other client in sight is gone."""
    wait_until(lambda: [client.id for client in observer.listing("clients")] == [observer.id],
               "the other clients to go")


def await_log(daemon: Daemon, text: str) -> None:
    wait_until(lambda: text in daemon.log(), f"{text!r} in the log")


def is_inert(text: str) -> bool:
    return all(" " <= letter <= "~" for letter in text.replace("\n", ""))


@contextlib.contextmanager
def client_process(path: Any, work: Callable[[Connection], Any] = lambda connection: None,
                   name: bytes | None = None) -> Iterator[int]:
    """Gives the pid of a process that has connected and done `work`. It ends with SIGKILL."""
    ready, announce = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            # Holding the parent's connections would keep them open.
            os.closerange(3, announce)
            os.closerange(announce + 1, 1024)
            if name:
                with open("/proc/self/comm", "wb") as comm:
                    comm.write(name)
            connection = Connection(path)
            work(connection)
            os.write(announce, b"!")
            signal.pause()
        finally:
            os._exit(1)
    os.close(announce)
    try:
        assert os.read(ready, 1), "the client process failed"
        yield pid
    finally:
        os.close(ready)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
