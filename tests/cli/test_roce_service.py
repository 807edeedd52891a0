"""Asking for RoCE devices, who gets them, and how they and their packets are shown."""

import json
import os
import re
import signal
import socket
import stat
import struct

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import Daemon, build_path, run, wait_until
from harness.clients import ALICE, BOB, OPEN_TO_ALL, await_log, tenant_section, tenant_socket
from harness.network import ROCE_PORT, free_address, network
from harness.rpc import Connection

IP_AND_UDP_BYTES = 28


def private_run(*words, prefix=(), **options):
    return run([*prefix, build_path("client/cli/verbsctl"), "run", "--private", *words], **options)


def verbsd(folder, config, *arguments):
    (folder / "conf").write_text(config)
    return run([build_path("daemon/verbsd"), "--config", folder / "conf", "--socket", folder / "s",
                *arguments], check=False)


def section(name, address):
    return f"[roce {name}]\naddress = {address}\n"


def device_names(path, user=None):
    with Connection(path, user=user) as client:
        return [device.name for device in client.listing("devices")]


def send_junk(daemon, payloads):
    """One at a time, so that the daemon's socket loses none."""
    with socket.socket(type=socket.SOCK_DGRAM) as peer, Connection(daemon.socket) as client:
        def received():
            return {counter.name: counter.value
                    for counter in client.get_status().links[0].counters}["received_packets"]

        peer.bind((free_address(), 0))
        for count, payload in enumerate(payloads, received() + 1):
            peer.sendto(payload, (daemon.roce, ROCE_PORT))
            wait_until(lambda: received() == count, "the packet to be counted")


def captured_payloads(content):
    offset, payloads = 24, []
    while offset < len(content):
        (length,) = struct.unpack_from("8xI", content, offset)
        payloads.append(content[offset + 16 + IP_AND_UDP_BYTES:offset + 16 + length])
        offset += 16 + length
    assert offset == len(content)
    return payloads


def test_a_private_run_has_roce0_alone():
    listed = private_run("--roce", free_address(), build_path("client/cli/verbsctl"), "devices")
    assert re.fullmatch(r"NAME.*\nroce0 +roce +\S+ +1 Ethernet +4096 +- ACTIVE *\n", listed.stdout)


def test_a_private_run_says_why_it_has_no_device():
    with Daemon(roce=free_address()) as first:
        result = private_run("--roce", first.roce, "true", check=False)
    assert result.returncode == 1 and f"{first.roce} cannot be used: it is taken" in result.stderr


@pytest.mark.not_quick
def test_the_host_view_shows_a_roce_card():
    address = free_address()
    shown = private_run("--roce", address, "sh", "-ec", """
        ls /sys/class/infiniband
        ls /sys/class/infiniband/roce0/device/net
        rdma link
        cd /sys/class/infiniband/roce0/ports/1
        cat link_layer lid gids/1 gid_attrs/types/1 gid_attrs/ndevs/1""").stdout
    assert [line.strip() for line in shown.splitlines()] == [
        "roce0", "lo", "link roce0/1 state ACTIVE physical_state LINK_UP netdev lo", "Ethernet",
        "0x0", f"0000:0000:0000:0000:0000:ffff:7f00:{int(address.split('.')[3]):04x}",
        "RoCE v2", "lo"]


@pytest.mark.parametrize("soft, others", [("auto", []), ("off", []), ("on", ["soft0"]),
                                          ("only", ["soft0"])])
def test_roce_devices_are_offered_whatever_soft_says(soft, others):
    with Daemon(section("lab", free_address()), roce=free_address(), soft=soft,
                arguments=["--no-host-devices"]) as daemon:
        assert device_names(daemon.socket) == ["roce0", "lab", *others]


def test_the_option_outranks_the_section():
    with Daemon(section("roce0", "no-such-link"), roce=free_address(), soft="only") as daemon:
        assert device_names(daemon.socket) == ["roce0", "soft0"]


def test_nothing_listens_unless_asked():
    def udp_sockets(daemon):
        own = {os.readlink(entry) for entry in os.scandir(f"/proc/{daemon.pid}/fd")}
        with open("/proc/net/udp") as table:
            return sum(f"socket:[{line.split()[9]}]" in own for line in table)

    with Daemon() as plain, Daemon(roce=free_address()) as asked:
        assert (udp_sockets(plain), udp_sockets(asked)) == (0, 1)
        assert plain.status()["links"] == {}


@pytest.mark.parametrize("address", ["192.0.2.7", "2001:db8::7", "eth0", "eth0.100", "eth0:1"])
def test_check_config_prints_the_section_and_knows_its_device(tmp_path, address):
    result = verbsd(tmp_path, f'[RoCE lab]\r\nAddress = "{address}" # here\r\n[device lab]\n'
                    "[tenant a]\ndevices = lab, roce0", "--check-config", "--roce", "lo")
    assert (result.returncode, result.stderr) == (0, "")
    assert section("lab", address) in result.stdout


@pytest.mark.parametrize("config, cause", [
    ("[roce]", ":1: [roce] needs a name"),
    ("[roce a]", "[roce a] needs an address"),
    (section("soft0", "lo"), ":1: soft0 is the built-in device"),
    ("[roce a]\naddresses = lo", "did you mean 'address'?"),
    ("[tenant a]\naddress = 192.0.2.7", "did you mean 'addresses'?"),
    ("[daemon]\naddress = lo", "address belongs in [roce]"),
    (section("a", "lo") + section("b", "lo"), "a and b have the same address"),
    *((section("a", bad), f":2: '{bad}' is not one IP address")
      for bad in ["0.0.0.0", "::", "192.0.2", "192.0.2.7/24", "192.0.2.7:4791", "fe80::1%lo",
                  "[::1]", "lo, eth0", "a-very-long-host.example"]),
])
def test_a_bad_section_is_named(tmp_path, config, cause):
    result = verbsd(tmp_path, config, "--check-config")
    assert result.returncode == 1 and cause in result.stderr


@pytest.mark.parametrize("config, arguments, cause", [
    (section("lab", "no-such-link"), [], "cannot offer lab: 'no-such-link' is neither"),
    ("", ["--roce", "a", "--roce", "b"], "--roce is given twice"),
    ("", ["--capture", "/dev/null"], "--capture needs a RoCE device"),
])
def test_a_daemon_that_cannot_do_as_asked_does_not_start(tmp_path, config, arguments, cause):
    result = verbsd(tmp_path, config, *arguments)
    assert result.returncode != 0 and cause in result.stderr
    assert not (tmp_path / "s").exists()


def test_a_reload_changes_who_has_a_device_but_not_the_device():
    lab, tenant = section("lab", free_address()), tenant_section("web")
    with Daemon(lab + tenant, soft="only") as daemon:
        web = tenant_socket(daemon, "web")
        assert device_names(web) == ["lab", "soft0"]
        daemon.reload_and_wait(lab + tenant + "[device lab]\n")
        assert device_names(web) == ["soft0"]
        for changed, name in [("", "lab"), (section("lab", "lo"), "lab"),
                              (lab + section("new", "lo"), "new")]:
            result = daemon.reload_and_wait(changed + tenant, check=False)
            assert result.returncode == 1 and f"[roce {name}] needs a restart" in result.stderr
            assert device_names(web) == ["soft0"]
        daemon.reload_and_wait(lab + tenant_section("web", "devices = lab") + "[device lab]\n")
        assert device_names(web) == ["lab"]
        with Connection(web) as client:
            assert not client.get_status().links


@pytest.mark.vm
def test_only_its_users_see_a_restricted_device_and_its_counters():
    with network() as (host, _), Daemon(f"{OPEN_TO_ALL}[device roce0]\nusers = {ALICE.uid}",
                                        roce="eth0", soft="only", wrapper=host.prefix) as daemon:
        for user, names in (ALICE, ["roce0"]), (BOB, []):
            assert device_names(daemon.socket, user) == [*names, "soft0"]
            with Connection(daemon.socket, user=user) as client:
                assert [link.device for link in client.get_status().links] == names


def test_counters_in_status_and_metrics():
    with Daemon(section("idle", free_address()), roce=free_address()) as daemon:
        send_junk(daemon, [b"junk"] * 3)
        links = daemon.status()["links"]
        zeroes = dict.fromkeys(links["roce0"], 0)
        assert {"retransmissions", "naks_sent", "naks_received", "bad_crcs"} < set(zeroes)
        assert links == {"idle": zeroes, "roce0": zeroes | {"received_packets": 3, "drops": 3}}
        assert re.search(r"(?s)\nroce0 *\n.*drops +3\n.*\nidle", daemon.ctl("status").stdout)
        samples = {(sample.labels["device"], sample.name): sample.value
                   for family in text_string_to_metric_families(daemon.ctl("metrics").stdout)
                   if family.name.startswith("verbsd_link_") and family.type == "counter"
                   for sample in family.samples}
        assert samples == {(device, f"verbsd_link_{name}_total"): value
                           for device in links for name, value in links[device].items()}


@pytest.mark.not_quick
@pytest.mark.parametrize("family", ["address", "address6"])
def test_tshark_reads_a_capture_of_the_self_test(tmp_path, family):
    with network() as (host, _):
        result = private_run("--roce", getattr(host, family), "--capture", "run.pcap",
                             build_path("client/cli/verbsctl"), "selftest", prefix=host.prefix,
                             cwd=tmp_path)
    assert "Testing roce0" in result.stdout
    assert stat.S_IMODE((tmp_path / "run.pcap").stat().st_mode) == 0o600
    packets = [packet["_source"]["layers"] for packet in json.loads(run([
        "tshark", "-n", "-r", tmp_path / "run.pcap", "-Tjson", "-oudp.check_checksum:TRUE",
        "-oip.check_checksum:TRUE", "-einfiniband.bth.opcode", "-eudp.checksum.status",
        "-eip.checksum.status"]).stdout)]
    # The first packets of a send and of a write, a read request, and an acknowledgement.
    assert {"0", "6", "12", "17"} <= {packet["infiniband.bth.opcode"][0] for packet in packets}
    checksum = "ip.checksum.status" if family == "address" else "udp.checksum.status"
    assert {packet[checksum][0] for packet in packets} == {"1"}


def test_a_capture_replaces_a_file_and_is_complete_at_a_stop(tmp_path):
    path, payloads = tmp_path / "old.pcap", [bytes([size]) * size for size in range(20)]
    path.write_bytes(bytes(100000))
    path.chmod(0o644)
    with Daemon(roce=free_address(), arguments=["--capture", str(path)]) as daemon:
        send_junk(daemon, payloads)
        daemon.stop()
        assert "capture" not in daemon.log()
    assert captured_payloads(path.read_bytes()) == payloads
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_stalled_capture_holds_up_nothing_and_counts_what_it_lacks(tmp_path):
    path = tmp_path / "fifo"
    os.mkfifo(path)
    assert "nothing reads" in verbsd(tmp_path, "", "--roce", free_address(), "--capture",
                                     path).stderr
    with (open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader,
          Daemon(roce=free_address(), arguments=["--capture", str(path)]) as daemon):
        send_junk(daemon, [bytes(65000)] * 300)
        daemon.process.send_signal(signal.SIGTERM)
        os.set_blocking(reader.fileno(), True)
        kept = len(captured_payloads(reader.read()))
        daemon.stop()
        assert 250 < kept < 300 and f"lacks {300 - kept} of 300 packets" in daemon.log()


def test_a_full_capture_file_ends_with_a_whole_packet(tmp_path):
    path = tmp_path / "small.pcap"
    with Daemon(roce=free_address(), arguments=["--capture", str(path)],
                wrapper=["prlimit", "--fsize=50000"]) as daemon:
        send_junk(daemon, [bytes(30000)])
        wait_until(lambda: path.stat().st_size > 30000, "the first packet to be written")
        send_junk(daemon, [bytes(30000)] * 2)
        await_log(daemon, "cannot be written: File too large")
        daemon.stop()
        assert "lacks 2 of 3 packets" in daemon.log()
    assert captured_payloads(path.read_bytes()) == [bytes(30000)]
