"""The header, the exported symbols, and what needs no real daemon."""

import errno
import os
import re

import pytest
from harness import ROOT, build_path, run
from harness.rpc import frame, pb
from scripted_daemon import ScriptedDaemon, serving

HEADERS = sorted((ROOT / "client/include").glob("*.h"))


def shared_library():
    return build_path("client/lib/libverbsd.so.0", "release")


def failure_of_example(env):
    result = run([build_path("client/examples/two_processes")], env=env, check=False)
    assert result.returncode == 1
    return result.stderr


@pytest.mark.not_quick
@pytest.mark.parametrize("compiler", ["gcc -x c -std=c99", "clang -x c++ -std=c++11"])
@pytest.mark.parametrize("header", HEADERS, ids=lambda header: header.name)
def test_header_compiles_strictly(compiler, header):
    run([*compiler.split(), "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only",
         f"-I{header.parent}", "-"], input=f"#include <{header.name}>\n" * 2)


@pytest.mark.not_quick
def test_exports_are_exactly_the_headers():
    text = "".join(header.read_text() for header in HEADERS)
    code = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    declared = set(re.findall(r"\b(verbsd_\w+)\(", code))
    symbols = run(["nm", "-D", "--defined-only", "--format=just-symbols", shared_library()]).stdout
    exported = [name.split("@@") for name in symbols.split() if not name.startswith("VERBSD_")]
    assert "verbsd_connect" in declared
    assert {name for name, version in exported} == declared


@pytest.mark.not_quick
def test_it_needs_no_rdma_library_and_never_prints_or_exits():
    needed = re.findall(r"NEEDED.*\[(\S+?)\.so", run(["readelf", "-d", shared_library()]).stdout)
    assert {name for name in needed if not name.startswith("ld")} == {"libc", "libprotobuf-c"}
    imports = run(["nm", "-D", "--undefined-only", shared_library()]).stdout
    assert not re.findall(r" (f?printf|f?puts|_?exit|pthread_create|sigaction|signal)@", imports)


def test_string_forms(cmocka):
    cmocka([build_path("tests/library/string_forms")])


@pytest.mark.parametrize("name, cause", [("absent", "No such file"), ("x" * 200, "at most 107")],
                         ids=["absent", "too_long"])
def test_no_daemon_names_the_socket(name, cause):
    name = f"/nonexistent/{name}"
    message = failure_of_example({**os.environ, "VERBSD_SOCKET": name})
    assert name in message and cause in message


def test_a_refused_connection_says_why():
    refusal = frame(pb.Reply(error=errno.EACCES, reason="user 1000 may not connect"))
    with serving(lambda client: client.sendall(refusal)) as env:
        message = failure_of_example(env)
    assert f"{env['VERBSD_SOCKET']} closed the connection: user 1000 may not connect" in message


def test_something_else_on_the_socket_is_an_error():
    with serving(lambda client: client.sendall(b"HTTP/1.1 400 Bad Request\r\n")) as env:
        assert f"{env['VERBSD_SOCKET']} sent a bad reply" in failure_of_example(env)


def test_device_faults(cmocka):
    daemon = ScriptedDaemon()
    with serving(daemon.serve) as env:
        cmocka([build_path("tests/library/scripted")], env=env | {"VERBSD_SESSION": "12345"})
    assert (daemon.hello.command, daemon.hello.session) == (b"scripted", 12345)
