"""What `meson install` puts in place, used from outside the checkout."""

import json
import os
import re

import pytest

from harness import ROOT, Daemon, build_path, run


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """Installed under DESTDIR, then moved to a place that the build never heard of."""
    folder = tmp_path_factory.mktemp("install")
    run(["meson", "install", "--no-rebuild", "-C", build_path("", "release"),
         "--destdir", folder / "stage"])
    moved = (folder / "stage/usr/local").rename(folder / "moved")
    assert not [path for path in (folder / "stage").rglob("*") if not path.is_dir()]
    return moved


@pytest.fixture
def installed(tree):
    with Daemon(executable=tree / "bin/verbsd", cwd="/") as daemon:
        yield daemon


def test_selftest(tree, installed, device):
    run([tree / "bin/verbsctl", "selftest", "--device", device], env=installed.env, cwd="/")


def test_private_run_finds_the_daemon_and_the_drop_in(tree):
    assert "soft0" in run([tree / "bin/verbsctl", "run", "--private", "--", "ibv_devices"]).stdout


def test_the_host_view_is_installed(tree):
    command = [tree / "bin/verbsctl", "run", "--private", "ls", "/sys/class/infiniband"]
    assert run(command).stdout == "soft0\n"


def test_outside_program(tree, installed, build_outside, tmp_path):
    (description,) = tree.rglob("verbsd.pc")
    env = {**installed.env, "PKG_CONFIG_PATH": str(description.parent),
           "LD_LIBRARY_PATH": str(description.parents[1])}
    assert run([build_outside(tmp_path, env=env), "soft0"], env=env).stdout == "data arrived\n"


def test_no_program_looks_for_libraries_in_the_checkout(tree):
    programs = [*tree.glob("bin/*"), *tree.rglob("*.so.*")]
    paths = re.findall(r"R(?:UN)?PATH.*\[(.*)\]", run(["readelf", "--dynamic", *programs]).stdout)
    assert programs
    assert [path for path in ":".join(paths).split(":") if path.startswith("/")] == []


def test_everything_goes_under_the_prefix(tmp_path):
    run(["meson", "setup", "--prefix=/opt/odd", tmp_path, ROOT])
    targets = json.loads(run(["meson", "introspect", "--installed", tmp_path]).stdout).values()
    assert "/opt/odd/bin/verbsd" in targets
    assert [target for target in targets if not target.startswith("/opt/odd/")] == []
    assert "ExecStart=/opt/odd/bin/verbsd\n" in (tmp_path / "systemd/verbsd.service").read_text()


def test_the_sandbox_is_rated_2_or_less(tree):
    run(["systemd-analyze", "security", "--offline=true", "--threshold=20",
         tree / "lib/systemd/system/verbsd.service"])


def manual(tree, page):
    result = run(["man", "--warnings", "--no-hyphenation", "--local-file",
                  tree / "share/man" / page], env={**os.environ, "LC_ALL": "C.UTF-8"})
    assert result.stderr == ""
    return result.stdout


def help_of(tree, program, *command):
    return run([tree / "bin" / program, *command, "--help"]).stdout


def test_manual_pages_cover_every_command_and_option(tree):
    commands = re.findall(r"^  ([a-z]+)  ", help_of(tree, "verbsctl"), re.MULTILINE)
    helps = "".join(help_of(tree, "verbsctl", command) for command in commands)
    assert "selftest" in commands
    for page, words in {
        "man1/verbsctl.1": commands + re.findall(r"--[a-z-]+", helps),
        "man8/verbsd.8": re.findall(r"--[a-z-]+", help_of(tree, "verbsd")),
    }.items():
        text = manual(tree, page)
        assert [word for word in words if word not in text] == []


def test_the_library_page_names_real_calls(tree):
    calls = re.findall(r"verbsd_\w+\(", manual(tree, "man3/libverbsd.3"))
    header = "".join(path.read_text() for path in (tree / "include").glob("verbsd*.h"))
    assert calls
    assert [call for call in calls if call not in header] == []


def effective_settings(tree, tmp_path, text):
    (tmp_path / "file").write_text(text)
    return run([tree / "bin/verbsd", "--check-config", "--config", tmp_path / "file"]).stdout


def test_the_sample_and_the_pages_agree_with_the_daemon(tree, tmp_path):
    # The packages make this group; the host need not have it.
    sample = (tree / "share/doc/verbsd/examples/verbsd.conf").read_text()
    sample = sample.replace("groups = verbsd", "")
    uncommented = re.sub(r"^#(?=[a-z[])", "", sample, flags=re.MULTILINE)
    defaults = effective_settings(tree, tmp_path, "")
    everything = effective_settings(tree, tmp_path, uncommented)
    assert effective_settings(tree, tmp_path, sample) == defaults
    assert everything.startswith(defaults)

    keys = set(re.findall(r"^(\w+) = ", everything, re.MULTILINE))
    assert {"qps", "pkeys"} < keys
    for text in manual(tree, "man5/verbsd.conf.5"), (ROOT / "docs/configuration.md").read_text():
        assert [key for key in keys if key not in text] == []


@pytest.mark.parametrize("line, offered", [
    ("verbsctl se", ["selftest"]),
    ("verbsctl --socket /a run --p", ["--private"]),
    ("verbsctl run --z", ["--zero-copy"]),
    ("verbsctl tree --device so", ["soft0"]),
    ("verbsctl run -- ibv_rc_p", ["ibv_rc_pingpong"]),
    ("verbsd --ch", ["--check-config"]),
    ("verbsd --soft = on", ["on", "only"]),
])
def test_completion(tree, line, offered):
    program = line.split()[0]
    script = ('source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); "_$1" "$1";'
              'echo "${COMPREPLY[@]}"')
    env = {**os.environ, "PATH": f"{tree / 'bin'}:{os.environ['PATH']}"}
    source = tree / "share/bash-completion/completions" / program
    result = run(["bash", "-c", script, source, *line.split()], env=env)
    assert sorted(set(result.stdout.split())) == offered
