import shlex
import shutil
from pathlib import Path

import pytest

from harness import run


@pytest.fixture(scope="session")
def build_outside():
    """Builds outside.c in a folder, with nothing but what pkg-config says."""
    def build(folder, **options):
        source = shutil.copy(Path(__file__).with_name("outside.c"), folder)
        flags = run(["pkg-config", "--cflags", "--libs", "verbsd"], **options).stdout
        run(["gcc", "-o", folder / "outside", source, *shlex.split(flags)], cwd=folder)
        return folder / "outside"

    return build
