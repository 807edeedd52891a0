"""libverbsd's calls, and the examples."""

import subprocess

from harness import build_path, run, wait_until


def test_library_calls(daemon, cmocka):
    cmocka([build_path("tests/cm/calls")], env=daemon.env)


def test_the_examples_echo(daemon, host):
    client = build_path("client/examples/echo_client")
    with subprocess.Popen([build_path("client/examples/echo_server"), "0"], env=daemon.env,
                          stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().split()[-1]
            for message in ("one", "two"):
                assert run([client, host, port, message], env=daemon.env).stdout == f"{message}\n"
            assert f"state=listening address=[::]:{port}" in daemon.ctl("tree").stdout
        finally:
            server.kill()
    wait_until(lambda: not daemon.status()["clients"], "the server's cleanup")
    assert "nobody listens" in run([client, host, port, "x"], env=daemon.env, check=False).stderr
