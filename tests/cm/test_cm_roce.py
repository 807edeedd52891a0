"""RoCE devices: what holds on every device, which device serves an address, and tenants."""

import errno

import pytest
import test_cm_connections as connections
from harness import Daemon, run
from harness.clients import tenant_section, tenant_socket
from harness.cm import Channel, Event, address, establish, pair_of
from harness.network import free_address, network
from harness.rpc import refused
from test_cm_policy import channels


def roce_daemon(config="", soft="off", roce=None, **options):
    return Daemon(config, soft=soft, roce=roce or free_address(), arguments=["--no-host-devices"],
                  **options)


def devices_between(caller, listener):
    return caller.call("query").device, establish(caller, listener).call("query").device


@pytest.fixture(scope="module")
def daemon():
    with roce_daemon() as running:
        yield running


@pytest.fixture
def device():
    return "roce0"


@pytest.fixture
def host(daemon):
    return daemon.roce


test_terms_and_data = connections.test_a_connection_carries_its_terms_and_then_data
test_datagram_services = connections.test_datagram_services_are_found
test_refusals = connections.test_refusals_say_why
test_notify = connections.test_notify_establishes_ahead_of_the_peer
test_a_dead_client = connections.test_a_dead_client_disconnects_its_peers_and_frees_its_ports
test_the_backlog = connections.test_the_backlog_bounds_requests_and_they_go_with_the_listener


@pytest.mark.parametrize("listen, connect", [
    ("127.0.0.1", "127.0.0.1"), ("0.0.0.0", "0.0.0.0"), ("::", "::1"), ("::", "127.0.0.1")])
def test_loopback_is_the_only_device_itself(server, client, listen, connect):
    listener = server.listen(listen)
    assert listener.call("query").device == ""
    assert devices_between(client.route_to(connect, listener.port), listener) == ("roce0", "roce0")


def test_addresses_out_of_reach_say_why(daemon, client):
    with refused(errno.EADDRNOTAVAIL, "roce0", daemon.roce):
        client.create_id().bind("127.0.0.9")
    for destination, fields, words in [
            ("2001:db8::1", {}, "IP version"), ("224.0.0.1", {}, "multicast"),
            ("127.0.0.9", {"source": address("127.0.0.1")}, "only its own device")]:
        caller = client.create_id().resolve(destination, 7471, **fields)
        assert words in caller.expect(Event.ADDR_ERROR).reason


def test_a_wildcard_listener_hears_every_device(client):
    second = free_address()
    with roce_daemon(f"[roce roce1]\naddress = {second}\n", soft="on") as both, \
            channels(both.socket, both.socket) as (server, neighbour):
        listener = server.listen("0.0.0.0")
        for host, name in (("127.0.0.1", "soft0"), (both.roce, "roce0"), (second, "roce1")):
            for caller in neighbour.create_id(), neighbour.create_id().bind("0.0.0.0"):
                caller.route_to(host, listener.port)
                assert devices_between(caller, listener) == (name, name)
            with refused(errno.EADDRINUSE, name):
                neighbour.listen(host, listener.port)
        assert devices_between(client.route_to(second, listener.port), listener)[1] == "roce1"


@pytest.mark.parametrize("family", ["address", "address6"])
@pytest.mark.not_quick
def test_hosts_whose_mtus_differ(family):
    with network() as (near, far):
        run([*far.prefix, "ip", "link", "set", "eth0", "mtu", "1500"])
        config = tenant_section("a", f"addresses = {getattr(near, family)}, "
                                f"{getattr(far, family)}\nports = 7471-7480")
        with roce_daemon(config, "on", getattr(near, family), wrapper=near.prefix) as calling, \
                roce_daemon(config, "off", getattr(far, family), wrapper=far.prefix) as serving, \
                channels(tenant_socket(calling, "a"), tenant_socket(serving, "a")) as (one, other):
            listener = other.listen(serving.roce, 7471)
            caller = one.route_to(serving.roce, 7471)
            assert caller.call("query").path.mtu == 5
            route = establish(caller, listener).call("query")
            assert route.path.mtu == caller.call("query").path.mtu == 3
            assert pair_of(route.destination) == (calling.roce, caller.port)
            if family == "address":
                lost = one.create_id().resolve("198.51.100.1", 7471)
                assert "no route" in lost.expect(Event.ADDR_ERROR).reason


def test_tenants_share_the_ports_and_are_held_to_theirs():
    own = free_address()
    config = (tenant_section("free") + tenant_section("elsewhere", "addresses = 192.0.2.7")
              + tenant_section("held", f"addresses = {own}\nports = 9000-9001"))
    with roce_daemon(config, roce=own) as daemon, channels(*(
            tenant_socket(daemon, name) for name in ("free", "elsewhere", "held"))) as tenants:
        free, elsewhere, held = tenants
        with refused(errno.EACCES, "addresses"):
            elsewhere.listen(own)
        with refused(errno.EADDRNOTAVAIL, "192.0.2.7"):
            elsewhere.listen("0.0.0.0")
        with refused(errno.EACCES, "ports"):
            held.listen(own, 9002)
        listener = held.listen("0.0.0.0", 9000)
        assert pair_of(listener.call("query").source) == (own, 9000)
        with refused(errno.EADDRINUSE):
            free.listen(own, 9000)
        establish(free.route_to(own, 9000), listener)
        assert held.route_to(own, 7471).port == 9001


@pytest.mark.parametrize("soft", ["off", "on"])
@pytest.mark.not_quick
def test_a_client_in_another_network_namespace_needs_a_tenant(soft):
    with network() as (near, far), \
            roce_daemon("", soft, near.address, wrapper=near.prefix) as own, \
            channels(own.socket) as (outsider,):
        with refused(errno.EACCES, "network namespace"):
            outsider.create_id().resolve(far.address, 7471)
        if soft == "off":
            with refused(errno.EACCES, "network namespace"):
                outsider.listen("0.0.0.0")
        else:
            listener = outsider.listen("0.0.0.0")
            caller = Channel(outsider.connection).route_to(near.address, listener.port)
            assert devices_between(caller, listener) == ("soft0", "soft0")
