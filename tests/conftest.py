"""Fixtures for every suite. docs/development.md explains how to write a test."""

import os
import signal

import pytest

pytest.register_assert_rewrite("harness")

from harness import SANITIZER_OPTIONS, Daemon  # noqa: E402


def pytest_configure(config):
    # Unwind as on Ctrl-C, so that no daemon or virtual machine outlives the run.
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    os.environ.update(SANITIZER_OPTIONS)
    # A test must never reach a daemon that it did not start, nor the caller's service manager.
    os.environ["VERBSD_SOCKET"] = "/nonexistent/verbsd.sock"
    for name in ("NOTIFY_SOCKET", "JOURNAL_STREAM", "WATCHDOG_USEC", "VERBSD_LOG_LEVEL"):
        os.environ.pop(name, None)
    for plugin in ("cmocka", "guest", "quick", "summary"):
        config.pluginmanager.import_plugin(f"harness.{plugin}")


def pytest_addoption(parser):
    parser.addoption("--no-vm", action="store_true", help="leave out the virtual machine's tests")
    parser.addoption("--quick", action="store_true", help="run only what `meson test` runs")
    parser.addoption("--model-seeds", type=int, default=4, help="runs of the model test")
    parser.addoption("--full-load", action="store_true", help="run tests/load at its full sizes")


@pytest.fixture(params=["soft0", pytest.param("rxe0", marks=pytest.mark.vm)])
def device(request):
    """Runs the test twice: with soft0 on the host, and with rxe0 in the virtual machine."""
    return request.param


@pytest.fixture
def daemon():
    """A running daemon with the default configuration."""
    with Daemon() as running:
        yield running
