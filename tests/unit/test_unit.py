"""Every cmocka program named test-* that meson defines under tests/unit. One not built fails."""

import json
from pathlib import Path

import pytest

from harness import build_path


def programs():
    build = json.loads(build_path("meson-info/meson-info.json").read_text())["directories"]["build"]
    folder = Path(build, "tests/unit")
    targets = json.loads(build_path("meson-info/intro-targets.json").read_text())
    paths = [Path(target["filename"][0]) for target in targets if target["type"] == "executable"]
    return sorted(str(path.relative_to(folder)) for path in paths
                  if path.is_relative_to(folder) and path.name.startswith("test-"))


@pytest.mark.parametrize("program", programs())
def test_unit(cmocka, program):
    cmocka([build_path(f"tests/unit/{program}")])
