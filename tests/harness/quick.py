"""The quick suite, which `meson test` runs: one build, any user, no virtual machine."""

from pathlib import Path

import pytest

from . import build

FOLDERS = [build.ROOT / "tests" / name
           for name in ("cli", "cm", "conformance", "library", "model", "rpc", "unit")]


def _is_quick(item: pytest.Item) -> bool:
    return (any(item.path.is_relative_to(folder) for folder in FOLDERS)
            and not any(map(item.get_closest_marker, ("not_quick", "vm", "vm_systemd"))))


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """The other folders import what a packager need not have."""
    outside = not any(collection_path.is_relative_to(folder) for folder in FOLDERS)
    return True if config.option.quick and outside and collection_path.is_file() else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """In a full run too, so that it finds a test which would fail for a packager."""
    build.default_variant_only = _is_quick(item)
