"""Who may connect, and what each user sees. Acting as other users needs root."""

import errno
import os

import pytest

from harness import Daemon
from harness.clients import ALICE, BOB, OPEN_TO_ALL, await_alone
from harness.rpc import Connection, EventSocket, User, pb, refused
from harness.verbs import Endpoint, Opcode, WcStatus

pytestmark = pytest.mark.vm

GROUP = 62000
NOT_ALLOWED = (errno.EACCES, errno.EPERM)


def test_started_by_hand_it_admits_only_its_own_user_and_root(daemon):
    with pytest.raises(PermissionError):
        Connection(daemon.socket, user=ALICE)
    # The credentials decide, whatever the socket's mode lets through.
    daemon.socket.chmod(0o666)
    with refused(NOT_ALLOWED, ALICE.uid):
        Connection(daemon.socket, user=ALICE, command=b"root")


def test_listed_users_and_groups_are_admitted():
    with Daemon(f"[access]\nusers = {ALICE.uid}\ngroups = {GROUP}\n") as daemon:
        many_groups = [*range(50000, 50300), GROUP]
        for user in (None, ALICE, User(BOB.uid, GROUP), User(BOB.uid, BOB.gid, many_groups)):
            with Connection(daemon.socket, user=user) as client:
                (listed,) = (entry for entry in client.listing("clients") if entry.id == client.id)
                assert (listed.uid, listed.pid) == (user.uid if user else 0, os.getpid())
        with refused(NOT_ALLOWED, BOB.uid):
            Connection(daemon.socket, user=BOB)


def test_a_restricted_device_is_hidden_from_the_rest():
    with Daemon(f"{OPEN_TO_ALL}[device soft0]\nusers = {ALICE.uid}\ngroups = {GROUP}\n") as daemon:
        for user in (None, ALICE, User(BOB.uid, BOB.gid, [GROUP])):
            with Connection(daemon.socket, user=user) as client:
                assert Endpoint(client).context
        with Connection(daemon.socket, user=BOB) as client:
            assert "soft0" not in [device.name for device in client.listing("devices")]
            with refused((errno.ENODEV, *NOT_ALLOWED), "soft0"):
                client.open_device(name="soft0")


def test_users_see_and_kick_only_their_own():
    with (Daemon(OPEN_TO_ALL) as daemon, Connection(daemon.socket) as root,
          Connection(daemon.socket, user=ALICE) as alice,
          Connection(daemon.socket, user=BOB) as bob):
        events = EventSocket()
        alice.watch(fd=events)
        assert Endpoint(bob).pd

        assert [client.id for client in alice.listing("clients")] == [alice.id]
        assert [account.uid for account in alice.listing("accounts")] == [ALICE.uid]
        assert not alice.get_status().ceilings and root.get_status().ceilings
        assert {client.uid for client in root.listing("clients")} == {0, ALICE.uid, BOB.uid}
        assert len(root.listing("objects", client=bob.id)) == 2
        for stranger in (bob, root):
            with refused(errno.ESRCH):
                alice.list_objects(client=stranger.id)
            with refused(errno.ESRCH):
                alice.kick_client(client=stranger.id)

        with Connection(daemon.socket, user=ALICE) as second:
            alice.kick_client(client=second.id)
            assert [reply.id for reply in second.replies_until_closed()] == [0]
        story = events.activities_until(pb.Activity.TYPE_DISCONNECT)
        assert {activity.client.uid for activity in story} == {ALICE.uid}

        root.kick_client(client=alice.id)
        root.kick_client(client=bob.id)
        await_alone(root)
        assert root.get_status().objects == 0


def test_each_user_has_a_quota_with_overrides():
    config = f"[quota]\npds = 1\n[group {GROUP}]\npds = 2\n[user {ALICE.uid}]\npds = 3\n"
    limits = [(User(ALICE.uid, GROUP), 3), (User(BOB.uid, BOB.gid, [GROUP]), 2),
              (User(61003, 1), 1)]
    with Daemon(OPEN_TO_ALL + config) as daemon:
        endpoints = [Endpoint(Connection(daemon.socket, user=user)) for user, _ in limits]
        for endpoint, (_, limit) in zip(endpoints, limits):
            for _ in range(limit):
                endpoint.connection.alloc_pd(handle=endpoint.context)
            with refused(errno.EDQUOT, "pds", limit):
                endpoint.connection.alloc_pd(handle=endpoint.context)


def test_an_explanation_keeps_another_users_addresses_secret():
    with (Daemon(OPEN_TO_ALL) as daemon, Connection(daemon.socket, user=ALICE) as alice,
          Connection(daemon.socket, user=BOB) as bob):
        near, far = Endpoint(alice), Endpoint(bob)
        secret = far.register(far.buffer.extent(), iova=0x5ec7e7000000)
        near.connect(far)
        near.post_send(Opcode.RDMA_WRITE, near.sge(0, 8), remote_addr=0, rkey=secret.rkey)
        failure = near.completion()
        assert failure.status == WcStatus.REM_ACCESS_ERR
        text = alice.explain(cq=near.cq, status=failure.status, qp_num=failure.qp_num)
        assert text and "5ec7e7" not in text and str(0x5ec7e7000000) not in text
