"""Where the programs under test are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
IN_VM = "VERBSD_IN_VM" in os.environ
# The sanitizers are too slow on an emulated processor.
DEFAULT_VARIANT = "release" if IN_VM else "asan"

SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=1:allocator_may_return_null=1",
    "UBSAN_OPTIONS": "print_stacktrace=1:halt_on_error=1",
    "TSAN_OPTIONS": "halt_on_error=1:second_deadlock_stack=1",
}


def build_path(relative: str, variant: str = DEFAULT_VARIANT) -> Path:
    """A file in build/VARIANT, which must exist."""
    path = ROOT / "build" / variant / relative
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; run ./dev build {variant}")
    return path
