"""Ends the output with "N passed, N failed, N skipped"."""

import pytest


def pytest_unconfigure(config: pytest.Config) -> None:
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None or config.option.help:
        return

    def count(*categories: str) -> int:
        return sum(len(terminal.stats.get(category, [])) for category in categories)

    terminal.write_line(f"{count('passed')} passed, {count('failed', 'error')} failed, "
                        f"{count('skipped', 'xfailed')} skipped")
