"""Addresses, ports, and which device serves them."""

import errno
import socket

import pytest
from harness import Daemon, run, wait_until
from harness.cm import UDP, Channel, Event, Option, address, establish, pair_of
from harness.rpc import Connection, refused

RXE_ADDRESS = "192.0.2.1"


@pytest.fixture
def host6(device):
    if device == "soft0":
        yield "::1"
        return
    run("ip address add 2001:db8::1/64 dev rdma0 nodad".split())
    yield "2001:db8::1"
    run("ip address delete 2001:db8::1/64 dev rdma0".split())


def test_binding_picks_a_port_and_a_device(server, client, device, host):
    bound, wildcard = server.create_id().bind(host), server.create_id().bind("0.0.0.0")
    assert bound.port >= 1024 and wildcard.port not in (0, bound.port)
    assert (bound.call("query").device, wildcard.call("query").device) == (device, "")
    assert "peer" not in bound.details
    rival = client.create_id()
    for taken, port in ((host, bound.port), ("0.0.0.0", bound.port), (host, wildcard.port)):
        with refused(errno.EADDRINUSE, port):
            rival.bind(taken, port)
    with refused((errno.EADDRNOTAVAIL, errno.ENODEV), "198.51.100.1"):
        rival.bind("198.51.100.1")
    port = bound.port
    bound.destroy()
    rival.bind(host, port)

    unbound = server.create_id()
    unbound.call("listen")
    assert unbound.details["address"] == f"0.0.0.0:{unbound.port}"
    assert unbound.details["backlog"] == 1024
    caller = client.create_id().route_to(host, unbound.port, source=address(host, 7470))
    assert establish(caller, unbound).details["peer"] == f"{host}:7470"


def test_reuseaddr_shares_a_port_but_not_with_a_listener(server, host):
    first = server.create_id().set(Option.REUSEADDR, 1).bind(host)
    second = server.create_id().set(Option.REUSEADDR, 1).bind(host, first.port)
    with refused(errno.EADDRINUSE):
        server.create_id().bind(host, first.port)
    with refused(errno.EADDRINUSE):
        first.call("listen")
    second.destroy()
    first.call("listen")
    with refused(errno.EADDRINUSE):
        server.create_id().set(Option.REUSEADDR, 1).bind(host, first.port)


def test_the_ipv6_wildcard_hears_both_families_unless_afonly(server, client, host, host6):
    both = server.listen("::")
    for destination in (host, host6):
        accepted = establish(client.route_to(destination, both.port), both)
        assert pair_of(accepted.call("query").source) == (destination, both.port)
    with refused(errno.EADDRINUSE):
        server.create_id().bind("0.0.0.0", both.port)

    only = server.create_id().set(Option.AFONLY, 1).bind("::")
    only.call("listen")
    caller = client.route_to(host, only.port)
    caller.shake("connect")
    caller.expect(Event.REJECTED)
    server.listen("0.0.0.0", only.port)
    with refused(errno.EINVAL, "AFONLY"):
        only.set(Option.AFONLY, 0)


def test_the_type_of_service_reaches_the_path(client, host):
    caller = client.create_id().set(Option.TOS, 96).route_to(host, 7471)
    assert caller.call("query").path.traffic_class == 96


def test_soft0_serves_the_hosts_own_addresses(server, client):
    listed = run(["hostname", "--all-ip-addresses"]).stdout.split()
    listener = server.listen("::")
    for own in ["127.0.0.2", *listed]:
        accepted = establish(client.route_to(own, listener.port), listener)
        assert pair_of(accepted.call("query").source)[0] == own
    for wildcard, loopback in (("0.0.0.0", "127.0.0.1"), ("::", "::1")):
        route = client.route_to(wildcard, listener.port).call("query")
        assert pair_of(route.destination) == (loopback, listener.port)


def test_soft0_has_ports_of_its_own(server, client):
    with socket.create_server(("127.0.0.1", 0)) as tcp, Daemon(soft="only") as other:
        port = tcp.getsockname()[1]
        server.listen("127.0.0.1", port)
        with Connection(other.socket) as connection:
            Channel(connection).listen("127.0.0.1", port)
    caller = client.route_to("127.0.0.1", port, UDP)
    caller.shake("connect")
    assert caller.expect(Event.UNREACHABLE).status == 1


@pytest.mark.vm
def test_with_both_devices_the_address_chooses():
    with Daemon(soft="on") as daemon, Connection(daemon.socket) as connection:
        server, client = Channel(connection), Channel(connection)
        listener = server.listen("0.0.0.0")
        for destination, device in (("127.0.0.1", "soft0"), (RXE_ADDRESS, "rxe0")):
            for caller in (client.create_id(), client.create_id().bind("0.0.0.0")):
                accepted = establish(caller.route_to(destination, listener.port), listener)
                assert accepted.call("query").device == caller.call("query").device == device

        # A bind that fails on one device leaves nothing on the other.
        port = server.create_id().bind("127.0.0.1", 7471).port
        with refused(errno.EADDRINUSE, "soft0"):
            server.create_id().bind("0.0.0.0", port)
        server.create_id().bind(RXE_ADDRESS, port)


@pytest.mark.vm
def test_a_device_can_be_removed_and_added_under_ids():
    add_device = "rdma link add rxe1 type rxe netdev spare0".split()
    run("ip link add spare0 up type dummy".split())
    try:
        run("ip address add 203.0.113.1/24 dev spare0".split())
        with Daemon(soft="off") as daemon, Connection(daemon.socket) as connection:
            channel = Channel(connection)
            for _ in range(2):
                run(add_device)
                wait_until(lambda: len(connection.listing("devices")) == 2, "the new device")
                listener = channel.listen("203.0.113.1")
                assert listener.call("query").device == "rxe1"
                run("rdma link delete rxe1".split(), timeout=30)
                listener.expect(Event.DEVICE_REMOVAL)
                with refused(errno.ENODEV, "removed"):
                    listener.call("disconnect")
                listener.destroy()
            listener = channel.listen(RXE_ADDRESS)
            establish(Channel(connection).route_to(RXE_ADDRESS, listener.port), listener)
            connection.close()
            wait_until(lambda: not run("rdma resource show cm_id".split()).stdout.strip(),
                       "the kernel's ids to go")
    finally:
        run("ip link delete spare0".split())
