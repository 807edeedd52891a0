"""Debian's programs that connect through librdmacm."""

import contextlib
import json
import re
import subprocess

import pytest
from compat_tools import background, verbsctl_run
from harness import run, wait_until
from harness.process import DEADLINE

RXE_ADDRESS = "192.0.2.1"
PINGS = 5

# Runs the server $1, and the client $2 once that listens and standard input has ended.
BOTH_ENDS = """
$1 &
until "$0" tree | grep -q state=listening; do kill -0 $! || exit; sleep 0.02; done
echo listening
cat
$2 || { kill $!; exit 1; }
wait $!
"""


def private_pair(server, client):
    words = verbsctl_run("--private", "--explain")
    return [*words, "sh", "-c", BOTH_ENDS, words[0], server, client]


def run_privately(server, client, **options):
    result = run(private_pair(server, client), **options)
    assert "never opened" not in result.stderr
    return result.stdout


def rping(role, address, options=""):
    return f"rping {role} -a {address} -C {PINGS} -V -v {options}"


def count_pings(output):
    return len(re.findall(r"ping data: rdma-ping-\d", output))


@pytest.mark.parametrize("listen, connect, options", [
    ("127.0.0.1", "127.0.0.1", ""),
    ("127.0.0.1", "127.0.0.1", "-q"),
    ("0.0.0.0", "127.0.0.1", "-S 65535"),
    ("::", "::1", ""),
])
def test_rping(listen, connect, options):
    output = run_privately(rping("-s", listen, options), rping("-c", connect, options))
    assert count_pings(output) == 2 * PINGS


def test_private_runs_share_no_port():
    command = private_pair(rping("-s", "127.0.0.1"), rping("-c", "127.0.0.1"))
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(background(command, stdin=subprocess.PIPE)) for _ in range(2)]
        wait_until(lambda: all("listening" in each.output() for each in runs), "both to listen")
        for each in runs:
            each.communicate(timeout=DEADLINE)
            assert (each.returncode, count_pings(each.output())) == (0, 2 * PINGS)


@pytest.mark.parametrize("command", ["ucmatose -c 4", "ucmatose -m -t 8 -a 14", "udaddy -c 4"])
def test_many_connections(command):
    output = run_privately(command, f"{command} -s 127.0.0.1")
    assert output.count("data transfers complete") == output.count("return status 0") == 2


def test_rdma_server_and_client():
    output = run_privately("rdma_server", "rdma_client -s 127.0.0.1")
    assert "rdma_server: end 0" in output and "rdma_client: end 0" in output


@pytest.mark.parametrize("program", ["ib_send_lat", "ib_write_bw -q 2", "ib_read_bw"])
def test_perftest(program):
    command = f"{program} -R -F -n 20 -s 1024"
    assert re.search(r"^ 1024 +[1-9]\d* ", run_privately(command, f"{command} 127.0.0.1"), re.M)


@pytest.mark.parametrize("verb", ["write", "send"])
def test_fio(verb, tmp_path):
    job = "fio --name=job --ioengine=rdma --port=8998 --bs=64k --size=1m --output-format=json"
    run_privately(f"{job} --rw=read --iodepth=16 --output=server.json",
                  f"{job} --rw=write --hostname=127.0.0.1 --verb={verb} --output=client.json",
                  cwd=tmp_path)
    text = (tmp_path / "client.json").read_text()
    (result,) = json.loads(text[text.index("{"):])["jobs"]
    assert (result["error"], result["write"]["io_bytes"]) == (0, 1 << 20)


@pytest.mark.vm
@pytest.mark.parametrize("options", ["", "-q"])
@pytest.mark.parametrize("through_verbsd", ["-s", "-c"])
def test_rping_with_the_systems_libraries(daemon, through_verbsd, options):
    def command(role):
        prefix = verbsctl_run("--explain") if role == through_verbsd else []
        return [*prefix, *rping(role, RXE_ADDRESS, options).split()]

    with background(command("-s"), env=daemon.env) as server:
        wait_until(lambda: "LISTEN" in run(["rdma", "resource", "show", "cm_id"]).stdout
                   or server.poll() is not None, "the server to listen")
        client = run(command("-c"), env=daemon.env)
        assert server.wait(DEADLINE) == 0
        for output in server.output(), client.stdout + client.stderr:
            assert count_pings(output) == PINGS
            assert "never opened" not in output
