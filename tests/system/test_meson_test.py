"""`meson test`, short of running the whole quick suite a second time."""

import os
import re

from harness import ROOT, build_path, run


def meson_test(folder, *pytest_arguments):
    return run(["meson", "test", "--no-rebuild", "-C", folder,
                "--test-args", " ".join(pytest_arguments)], check=False)


def test_it_runs_tests_and_leaves_out_what_a_packager_lacks():
    result = meson_test(build_path(""), "--collect-only", "-q")
    assert result.returncode == 0, result.stdout
    listed = set(re.findall(r"tests/\S+::(\S+)", result.stdout))
    assert {"test_conformance[soft0]", "test_unit[test-config]"} <= listed
    assert not {"test_conformance[rxe0]", "test_threads[room]"} & listed

    result = meson_test(build_path(""), "tests/unit", "-k", "test-config")
    assert result.returncode == 0 and re.search(r"[1-9]\d* passed, 0 failed", result.stdout)


def test_it_takes_its_programs_from_the_folder_that_it_runs_in(tmp_path):
    """With no options. Nothing is built there, so a pass would have come from another build."""
    folder = tmp_path / "any folder"
    run(["meson", "setup", folder, ROOT], env={"PATH": os.environ["PATH"]})
    result = meson_test(folder, "tests/unit", "-k", "test-config")
    assert result.returncode != 0
    assert f"{folder}/tests/unit/test-config is missing" in result.stdout
