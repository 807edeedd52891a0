"""Every cmocka program named test-* that is built under tests/unit."""

import os

import pytest

from harness import build_path

FOLDER = build_path("tests/unit")
PROGRAMS = sorted(
    str(path.relative_to(FOLDER))
    for path in FOLDER.rglob("test-*")
    if path.is_file() and os.access(path, os.X_OK)
)


@pytest.mark.parametrize("program", PROGRAMS)
def test_unit(cmocka, program):
    cmocka([FOLDER / program])
