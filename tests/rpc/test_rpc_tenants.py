"""Tenants: all these clients have one uid, and only their sockets tell them apart."""

import errno
import os

import pytest

from harness import Daemon
from harness.clients import tenant_section, tenant_socket
from harness.rpc import Connection, EventSocket, pb, refused
from harness.verbs import Endpoint, QpMask, QpState

NOT_ALLOWED = (errno.EACCES, errno.EPERM)


@pytest.fixture(scope="module")
def shared_daemon():
    with Daemon(tenant_section("web", "pds = 2") + tenant_section("db", "pds = 2")
                + tenant_section("blind", "devices = other0")
                + tenant_section("closed", f"users = {os.getuid() + 1}")
                + tenant_section("held", "gid_indexes = 0\npkeys = 0xffff\ntraffic_classes = 8-9")
                + tenant_section("astray", "gid_indexes = 5\npkeys = 0x8001")) as daemon:
        yield daemon


@pytest.fixture
def enter(shared_daemon, client):
    connections = []

    def connect(tenant):
        connections.append(Connection(tenant_socket(shared_daemon, tenant)))
        return connections[-1]

    yield connect
    for connection in connections:
        connection.close()


def test_a_tenant_cannot_starve_another(enter, near):
    first, second = Endpoint(enter("web")), Endpoint(enter("web"))
    assert first.pd and second.pd
    with refused(errno.EDQUOT, "pds", 2):
        first.connection.alloc_pd(handle=first.context)
    assert Endpoint(enter("db")).pd and near.pd


def test_a_tenant_sees_only_itself(enter, client, near):
    web, db = enter("web"), enter("db")
    events = EventSocket()
    web.watch(fd=events)
    assert Endpoint(db).mr and near.mr
    colleague = enter("web")
    assert Endpoint(colleague).pd

    assert {entry.id for entry in web.listing("clients")} == {web.id, colleague.id}
    assert [account.tenant for account in web.listing("accounts")] == ["web"]
    status = web.get_status()
    assert (status.clients, status.objects, status.registered_bytes) == (1, 2, 0)
    assert not status.ceilings
    for stranger in (db, client):
        with refused(errno.ESRCH):
            web.list_objects(client=stranger.id)
    story = events.activities_until(pb.Activity.TYPE_CREATE)
    assert {activity.client.id for activity in story} == {colleague.id}


def test_nobody_administers_through_a_tenants_socket(enter, client):
    web = enter("web")
    for other in (enter("web"), enter("db"), client):
        with refused(errno.EPERM, "tenant"):
            web.kick_client(client=other.id)
        assert other.get_status()


def test_a_tenant_has_only_its_devices(enter):
    blind = enter("blind")
    assert blind.listing("devices") == []
    with refused((errno.ENODEV, *NOT_ALLOWED), "soft0"):
        blind.open_device(name="soft0")


def test_a_tenant_may_list_its_users(enter):
    with refused(NOT_ALLOWED):
        enter("closed")


def test_traffic_classes_are_held_to_the_list(enter):
    held = Endpoint(enter("held"))
    held.to_init()
    for traffic_class in (0, 7, 10):
        with refused(NOT_ALLOWED, "traffic class"):
            held.connection.create_ah(pd=held.pd, attr=held.path(traffic_class=traffic_class))
        with refused(NOT_ALLOWED, "traffic class"):
            held.to_rtr(held.qp.number, traffic_class=traffic_class)
    held.connection.create_ah(pd=held.pd, attr=held.path(traffic_class=8))
    held.to_rtr(held.qp.number, traffic_class=9)
    held.to_rts()
    with refused(NOT_ALLOWED, "traffic class"):
        held.modify(QpMask.ALT_PATH, QpState.RTS, alt_port_num=1,
                    alt_ah_attr=held.path(traffic_class=10))


def test_gid_indexes_and_pkeys_are_held_to_the_list(enter, near):
    astray = Endpoint(enter("astray"))
    with refused(NOT_ALLOWED, "GID index"):
        astray.connection.create_ah(pd=astray.pd, attr=near.path())
    with refused(NOT_ALLOWED, "P_Key"):
        astray.to_init()


def test_a_tenants_folder_outlives_a_restart():
    with Daemon(tenant_section("web")) as daemon:
        path = tenant_socket(daemon, "web")
        # A container's bind mount holds on to the folder as this descriptor does.
        folder = os.open(path.parent, os.O_PATH)
        daemon.stop()
        daemon.start()
        with Connection(f"/proc/self/fd/{folder}/{path.name}") as client:
            assert client.listing("clients")[0].tenant == "web"
        os.close(folder)
