"""A private daemon for one test."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Mapping, Sequence

from .build import DEFAULT_VARIANT, build_path
from .process import DEADLINE, assert_no_sanitizer_report, run, wait_until


class Daemon:
    """
    Use it in a `with` statement: on leaving, it must exit with 0 on SIGTERM, and cleanly.

    "{folder}" in `config` stands for the daemon's temporary folder, for tenants' sockets.
    `environment` is added to the daemon's, `wrapper` goes before its command line, and `options`
    go to Popen. With `roce`, an address such as network.free_address() gives, it offers roce0 too.
    """

    def __init__(self, config: str = "", *, variant: str = DEFAULT_VARIANT,
                 executable: Path | None = None, soft: str = "on", arguments: Sequence[str] = (),
                 environment: Mapping[str, str] | None = None, wrapper: Sequence[str] = (),
                 roce: str | None = None, **options: Any) -> None:
        executable = executable or build_path("daemon/verbsd", variant)
        self.variant = variant
        self.roce = roce
        # Not pytest's tmp_path, which can be too long for a socket address.
        self.folder = Path(tempfile.mkdtemp(prefix="verbsd-"))
        self.folder.chmod(0o755)
        self.socket = self.folder / "verbsd.sock"
        self.config_path = self.folder / "verbsd.conf"
        self.log_path = self.folder / "log"
        # The environment for this daemon's clients.
        self.env = {**os.environ, "VERBSD_SOCKET": str(self.socket)}
        self._command = [*wrapper, str(executable), "--socket", str(self.socket),
                         "--config", str(self.config_path), f"--soft={soft}",
                         *(["--roce", roce] if roce else []), *arguments]
        self._options: dict[str, Any] = {"env": {**os.environ, **(environment or {})}, **options}
        self._running = False
        self._write_config(config)

    def __enter__(self) -> "Daemon":
        try:
            self.start()
        except BaseException:
            self._discard()
            raise
        return self

    def __exit__(self, failure: Any, *details: Any) -> None:
        try:
            if self._running and failure is None:
                self.stop()
        finally:
            self._discard()

    @property
    def pid(self) -> int:
        return self.process.pid

    def start(self) -> None:
        """Also starts it again after stop() or kill()."""
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log,
                                            stderr=log, **self._options)
        self._running = True
        wait_until(self._accepts, "the daemon to accept connections")

    def stop(self) -> None:
        self.process.terminate()
        status = self.process.wait(DEADLINE)
        self._running = False
        assert_no_sanitizer_report(self.log())
        assert status == 0, f"the daemon exited with {status}:\n{self.log()[-5000:]}"

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._running = False

    def reload(self, config: str) -> None:
        """Does not wait for the new settings to take effect."""
        self._write_config(config)
        self.process.send_signal(signal.SIGHUP)

    def reload_and_wait(self, config: str, **options: Any) -> subprocess.CompletedProcess[str]:
        self._write_config(config)
        return self.ctl("reload", **options)

    def log(self) -> str:
        return self.log_path.read_text(errors="backslashreplace")

    def ctl(self, *arguments: Any, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs verbsctl against this daemon; `options` are those of run()."""
        verbsctl = build_path("client/cli/verbsctl", self.variant)
        options.setdefault("env", self.env)
        return run([verbsctl, *arguments], **options)

    def status(self) -> dict[str, Any]:
        return json.loads(self.ctl("status", "--json").stdout)

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def memfd_mappings(self) -> int:
        return Path(f"/proc/{self.pid}/maps").read_bytes().count(b" /memfd:")

    def _write_config(self, config: str) -> None:
        draft = self.config_path.with_suffix(".new")
        draft.write_text(config.replace("{folder}", str(self.folder)))
        draft.replace(self.config_path)

    def _accepts(self) -> bool:
        status = self.process.poll()
        assert status is None, f"the daemon exited with {status}:\n{self.log()}"
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(DEADLINE)
            try:
                probe.connect(str(self.socket))
            except (FileNotFoundError, ConnectionRefusedError):
                return False
            # Wait for the daemon to hang up too, so that the probe is in nobody's counts.
            probe.shutdown(socket.SHUT_WR)
            while probe.recv(4096):
                pass
        return True

    def _discard(self) -> None:
        if self._running:
            self.kill()
        if self.log_path.exists():
            print(f"The daemon's log:\n{self.log()[-10000:]}")  # pytest shows it on failure
        shutil.rmtree(self.folder)
