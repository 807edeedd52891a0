"""Quotas, privileged ports, tenants and network namespaces."""

import contextlib
import ctypes
import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import Daemon, build_path, run, wait_until
from harness.clients import ALICE, OPEN_TO_ALL, tenant_section, tenant_socket
from harness.cm import Channel, Event, Option, establish, pair_of
from harness.rpc import Connection, refused

RXE_ADDRESS = "192.0.2.1"
CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def channels(*paths, **options):
    with contextlib.ExitStack() as stack:
        yield [Channel(stack.enter_context(Connection(path, **options))) for path in paths]


def connect_from_another_network(path):
    def connect():
        assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
        return Connection(path)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(connect).result()


def test_quotas_bound_channels_ids_and_incoming_requests(device, host):
    config = "[quota]\ncm_channels = 2\ncm_ids = 3\n"
    with Daemon(config, soft="only" if device == "soft0" else "off") as daemon, \
            channels(daemon.socket, daemon.socket) as (server, client):
        with refused(errno.EDQUOT, "cm_channels", 2):
            Channel(server.connection)
        listener, spare = server.listen(host), server.create_id()
        caller = client.route_to(host, listener.port)
        with refused(errno.EDQUOT, "cm_ids", 3):
            client.create_id()
        caller.shake("connect")
        caller.expect(Event.REJECTED)
        assert server.connection.usage()["cm_ids"].refusals == 2
        caller.destroy()
        spare.destroy()
        establish(client.route_to(host, listener.port), listener)


def test_tenants_have_port_spaces_of_their_own():
    with Daemon(tenant_section("a") + tenant_section("b"), soft="only") as daemon:
        a, b = tenant_socket(daemon, "a"), tenant_socket(daemon, "b")
        with channels(a, a, b, daemon.socket) as (server, client, neighbour, main):
            listener = server.listen("0.0.0.0", 7471)
            for outsider in (neighbour, main):
                caller = outsider.route_to("127.0.0.1", 7471)
                caller.shake("connect")
                caller.expect(Event.REJECTED)
                outsider.listen("0.0.0.0", 7471)
            establish(client.route_to("127.0.0.1", 7471), listener)


def test_a_tenant_is_held_to_its_devices_and_fabric():
    config = (tenant_section("none") + "devices = absent0\n"
              + tenant_section("held") + "pkeys = 0x8001\ntraffic_classes = 8\n")
    with Daemon(config, soft="only") as daemon, \
            channels(tenant_socket(daemon, "none"), tenant_socket(daemon, "held")) as (none, held):
        with refused(errno.ENODEV, "no InfiniBand"):
            none.listen("0.0.0.0")
        with refused(errno.EACCES, "traffic_classes"):
            held.create_id().set(Option.TOS, 8).set(Option.TOS, 16)
        with refused(errno.EACCES, "pkeys"):
            held.create_id().bind("127.0.0.1")
        event = held.create_id().resolve("::1", 7471).expect(Event.ADDR_ERROR)
        assert event.status == -errno.EACCES


@pytest.mark.vm
@pytest.mark.parametrize("soft", ["only", "off"])
def test_privileged_ports_need_the_privilege(soft):
    with Daemon(OPEN_TO_ALL, soft=soft) as daemon:
        with channels(daemon.socket, user=ALICE) as (user,), channels(daemon.socket) as (root,):
            with refused(errno.EACCES, "privileged"):
                user.listen("0.0.0.0", 1023)
            with refused(errno.EACCES, "privileged"):
                user.create_id().resolve(RXE_ADDRESS, 7471, source={"ip": bytes(4), "port": 80})
            user.listen("0.0.0.0", 1024)
            root.listen("0.0.0.0", 1023)
        for wrapper in (["setpriv", "--bounding-set=-net_bind_service"], ["unshare", "-Ur"]):
            result = run([*wrapper, build_path("client/examples/echo_server"), 80], env=daemon.env,
                         check=False, timeout=20)
            assert "privileged" in result.stderr


@pytest.mark.vm
def test_another_network_namespace_needs_addresses_and_ports():
    config = (OPEN_TO_ALL + tenant_section("bare") + tenant_section("given")
              + f"addresses = {RXE_ADDRESS}\nports = 80, 9000-9001\npkeys = 0xffff\n")
    # As in the package, the daemon cannot look into its clients.
    wrapper = ["setpriv", "--bounding-set=-all"]
    with Daemon(config, soft="off", wrapper=wrapper) as daemon, \
            channels(daemon.socket, user=ALICE) as (native,):
        for path in (daemon.socket, tenant_socket(daemon, "bare")):
            with connect_from_another_network(path) as connection:
                with refused(errno.EACCES, "network namespace"):
                    Channel(connection).listen(RXE_ADDRESS)
                with refused(errno.EACCES, "network namespace"):
                    Channel(connection).create_id().resolve(RXE_ADDRESS, 9000)

        with connect_from_another_network(tenant_socket(daemon, "given")) as connection:
            given = Channel(connection)
            for host, port, words in (("192.0.2.2", 9000, "addresses"), ("::", 9000, "addresses"),
                                      (RXE_ADDRESS, 9002, "ports"),
                                      (RXE_ADDRESS, 80, "privileged")):
                with refused(errno.EACCES, words):
                    given.listen(host, port)
            listener = given.listen("0.0.0.0", 9000)
            assert pair_of(listener.call("query").source) == (RXE_ADDRESS, 9000)
            establish(native.route_to(RXE_ADDRESS, 9000), listener)
            assert given.route_to(RXE_ADDRESS, 7471).port == 9001
            with refused(errno.EADDRINUSE):
                given.create_id().bind("0.0.0.0")


@pytest.mark.vm
def test_a_restricted_device_is_not_reached_by_address():
    with Daemon(OPEN_TO_ALL + "[device rxe0]\nusers = root\n", soft="off") as daemon:
        run("ip link add spare0 up type dummy".split())
        try:
            run("rdma link add rxe1 type rxe netdev spare0".split())
            with channels(daemon.socket, user=ALICE) as (user,), \
                    channels(daemon.socket) as (root,):
                with refused(errno.EACCES, "device"):
                    user.listen(RXE_ADDRESS)
                event = user.create_id().resolve(RXE_ADDRESS, 7471).expect(Event.ADDR_ERROR)
                assert (event.status, event.route.device) == (-errno.EACCES, "")
                caller = root.route_to(RXE_ADDRESS, user.listen("0.0.0.0").port)
                caller.shake("connect")
                caller.expect(Event.REJECTED)
                assert user.poll() is None
        finally:
            run("ip link delete spare0".split())
            wait_until(lambda: not os.path.exists("/sys/class/infiniband/rxe1"), "rxe1 to go")


@pytest.mark.parametrize("line, cause", [("addresses = 192.0.2.0/24", "not the IPv4 or IPv6"),
                                         ("addresses = ::", "not the IPv4 or IPv6"),
                                         ("ports = 65536", "0 to 65535")])
def test_bad_addresses_and_ports_in_the_configuration(tmp_path, line, cause):
    (tmp_path / "conf").write_text(f"[tenant a]\n{line}\n")
    result = run([build_path("daemon/verbsd"), "--check-config", "--config", tmp_path / "conf"],
                 check=False)
    assert result.returncode and cause in result.stderr
