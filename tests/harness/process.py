"""Running programs and waiting for conditions, always with a deadline."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import time
from typing import Any, Callable, Sequence, TypeVar

from .build import IN_VM

# Seconds; generous, since no test asserts on speed.
DEADLINE = 90 if IN_VM else 30

_SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|SUMMARY): \w+Sanitizer|: runtime error: ")

T = TypeVar("T")


def wait_until(condition: Callable[[], T], what: str = "", timeout: float = DEADLINE) -> T:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s in vain for {what or condition}")
        time.sleep(pause)
        pause = min(pause * 2, 0.2)
    return value


def assert_no_sanitizer_report(output: str) -> None:
    if _SANITIZER_REPORT.search(output):
        raise AssertionError(f"a sanitizer reported:\n{output[-20000:]}")


def execute(command: Sequence[Any], timeout: float, input: str | None = None,
            **options: Any) -> tuple[subprocess.CompletedProcess[str], bool]:
    """The result, and whether time ran out, in which case the program's children die with it."""
    arguments = [str(word) for word in command]
    defaults: dict[str, Any] = {
        "stdin": subprocess.DEVNULL if input is None else subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "errors": "backslashreplace",
    }
    finished = False
    with subprocess.Popen(arguments, start_new_session=True, **defaults | options) as process:
        try:
            stdout, stderr = process.communicate(input, timeout)
            finished = True
        except subprocess.TimeoutExpired:
            pass
        finally:
            if not finished:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if not finished:
            stdout, stderr = process.communicate(timeout=DEADLINE)
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr), not finished


def run(command: Sequence[Any], check: bool = True, timeout: float = 2 * DEADLINE,
        **options: Any) -> subprocess.CompletedProcess[str]:
    """Captures output as text. A timeout or a sanitizer report fails even without `check`."""
    result, timed_out = execute(command, timeout, **options)
    output = (result.stdout or "") + (result.stderr or "")
    assert_no_sanitizer_report(output)
    if timed_out or (check and result.returncode != 0):
        end = f"ran for over {timeout} s" if timed_out else f"exited with {result.returncode}"
        raise AssertionError(f"{shlex.join(result.args)} {end}:\n{output[-20000:]}")
    return result
