"""Running Debian's programs on the drop-in."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from harness import build_path, run, wait_until
from harness.process import DEADLINE

GID_INDEX = "1"  # the IPv4 address of rxe0; soft0 has a GID there too


def verbsctl_run(*options):
    """The words before a command. The release build, since the programs have no sanitizers."""
    return [build_path("client/cli/verbsctl", "release"), "run", *options, "--"]


@contextlib.contextmanager
def background(command, **options):
    """A process whose `output()` is what it has printed so far. It is killed at the end."""
    with tempfile.NamedTemporaryFile() as log:
        defaults = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with subprocess.Popen(command, start_new_session=True, **defaults | options) as process:
            process.output = lambda: Path(log.name).read_text(errors="backslashreplace")
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                print(process.output())  # pytest shows it on failure


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    """Looks without connecting, since these servers accept only once."""
    rows = [line.split() for table in Path("/proc/net").glob("tcp*")
            for line in table.read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def run_pair(command, env, server_prefix=None, client_prefix=None):
    """Runs `command` as server and as client, by default on the drop-in. Gives both outputs."""
    port = free_port()
    server_words, client_words = (
        [*(verbsctl_run("--explain") if prefix is None else prefix), *command, "-p", str(port)]
        for prefix in (server_prefix, client_prefix))
    with background(server_words, env=env) as server:
        wait_until(lambda: is_listening(port) or server.poll() is not None, "the server to listen")
        client = run([*client_words, "127.0.0.1"], env=env)
        assert server.wait(DEADLINE) == 0
        outputs = server.output(), client.stdout + client.stderr
    for output in outputs:
        assert "never opened" not in output
        assert "]: failed:" not in output
    return outputs
