"""What the test suites share."""

from .build import DEFAULT_VARIANT, IN_VM, ROOT, SANITIZER_OPTIONS, build_path
from .daemon import Daemon
from .process import assert_no_sanitizer_report, run, wait_until

__all__ = [
    "DEFAULT_VARIANT",
    "IN_VM",
    "ROOT",
    "SANITIZER_OPTIONS",
    "Daemon",
    "assert_no_sanitizer_report",
    "build_path",
    "run",
    "wait_until",
]
