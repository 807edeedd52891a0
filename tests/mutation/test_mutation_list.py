"""The list of checks for ./dev mutate must follow the code."""

from checks import CHECKS, read_sources
from harness import ROOT


def test_each_check_occurs_once():
    sources = read_sources(ROOT)
    counts = {check.text: len(check.places(sources)) for check in CHECKS}
    assert {text: count for text, count in counts.items() if count != 1} == {}


def test_the_guarding_tests_exist():
    files = {tests[0].split("::")[0] for check in CHECKS for tests in check.tests}
    assert [name for name in files if not (ROOT / name).exists()] == []
