"""Every quota is hit, named and refunded."""

import errno
import itertools
import re

import pytest

from harness import Daemon, wait_until
from harness.clients import await_alone
from harness.rpc import Connection, EventSocket, Refused, frame, refused
from harness.verbs import PAGE, Buffer, Endpoint, QpType

group_numbers = itertools.count(1)


def join_a_group(client, endpoint):
    qp = endpoint.create_qp(qp_type=QpType.UD).handle
    gid = b"\xff\x12" + next(group_numbers).to_bytes(14, "big")
    client.attach_mcast(qp=qp, gid=gid, lid=0xc001)
    return qp


def map_a_buffer(client, endpoint):
    buffer = Buffer(client, PAGE)
    endpoint.register(buffer.extent())
    return buffer.handle


def create_channel(client, endpoint):
    return client.create_channel(handle=endpoint.context, fd=EventSocket()).handle


# A limit, and a way to use some of it that gives the handle to destroy for a refund.
QUOTAS = {
    "contexts": (3, lambda c, e: c.open_device(name="soft0").handle),
    "buffers": (3, lambda c, e: Buffer(c).handle),
    "pds": (3, lambda c, e: c.alloc_pd(handle=e.context).handle),
    "mrs": (3, lambda c, e: e.register(e.buffer.extent()).handle),
    "mws": (3, lambda c, e: c.alloc_mw(pd=e.pd, type=2).handle),
    "channels": (3, create_channel),
    "cqs": (3, lambda c, e: c.create_cq(context=e.context, cqe=1).handle),
    "xrcds": (3, lambda c, e: c.open_xrcd(context=e.context, create=True).handle),
    "ahs": (3, lambda c, e: c.create_ah(pd=e.pd, attr=e.path()).handle),
    "srqs": (3, lambda c, e: c.create_srq(pd=e.pd, attr={"max_wr": 1, "max_sge": 1}).handle),
    "qps": (3, lambda c, e: e.create_qp().handle),
    "cm_channels": (3, lambda c, e: c.cm_create_channel(fd=EventSocket()).handle),
    "multicast_groups": (3, join_a_group),
    "registered_bytes": (13 * PAGE, lambda c, e: e.register(e.buffer.extent()).handle),
    "queue_bytes": (2**21, lambda c, e: c.create_cq(context=e.context, cqe=1024).handle),
    "mappings": (7, map_a_buffer),
    "descriptors": (17, create_channel),
}


def fill(make):
    """The handles made, and the refusal that came after them."""
    handles = []
    with pytest.raises(Refused) as refusal:
        for _ in range(100):
            handles.append(make())
    assert refusal.value.errno == errno.EDQUOT
    return handles, refusal.value


@pytest.mark.parametrize("name", QUOTAS)
def test_a_quota_is_hit_named_and_refunded(name):
    limit, make = QUOTAS[name]
    with Daemon(f"[quota]\n{name} = {limit}\n") as daemon, Connection(daemon.socket) as observer:
        idle = observer.usage()[name].used
        with Connection(daemon.socket) as client:
            endpoint = Endpoint(client)
            handles, refusal = fill(lambda: make(client, endpoint))
            # A refused descriptor counts until a worker has closed it.
            wait_until(lambda: observer.usage()[name].used <= limit, "the use to fall")
            usage = observer.usage()[name]
            assert (usage.limit, usage.refusals) == (limit, 1)
            assert usage.is_bytes or usage.used == limit
            assert name in refusal.reason
            numbers = re.findall(r"\d+", refusal.reason)
            assert str(limit) in numbers and str(usage.used) in numbers

            client.destroy(handle=handles[-1])
            wait_until(lambda: observer.usage()[name].used < usage.used, "the refund")
            make(client, endpoint)
        wait_until(lambda: observer.usage()[name].used == idle, "the rest to be refunded")


def test_connections_are_limited():
    with Daemon("[quota]\nconnections = 2\n") as daemon, Connection(daemon.socket) as first:
        with Connection(daemon.socket), refused(errno.EDQUOT, "connections", 2):
            Connection(daemon.socket)
        await_alone(first)
        with Connection(daemon.socket):
            assert first.usage()["connections"].used == 2


def test_unread_replies_are_limited_and_none_is_lost():
    limit = 2**18
    with (Daemon(f"[quota]\nreply_bytes = {limit}\n") as daemon,
          Connection(daemon.socket) as client, Connection(daemon.socket) as observer):
        mr = Endpoint(client).mr.handle
        requests = [client.request("read_mr", mr=mr, length=16384) for _ in range(200)]
        client.socket.sendall(b"".join(map(frame, requests)))
        held = wait_until(lambda: observer.usage()["reply_bytes"].used, "replies to queue")
        assert held <= limit
        assert [client.receive().id for _ in requests] == [request.id for request in requests]
        wait_until(lambda: observer.usage()["reply_bytes"].used == 0, "the refund")


def test_a_quota_is_summed_over_connections():
    with (Daemon("[quota]\npds = 3\n") as daemon,
          Connection(daemon.socket) as first, Connection(daemon.socket) as second):
        one, other = Endpoint(first), Endpoint(second)
        assert one.pd
        assert len(fill(lambda: second.alloc_pd(handle=other.context))[0]) == 2
        first.close()
        await_alone(second)
        assert other.pd


def test_a_refused_request_is_not_charged(client, near):
    assert near.mr and near.cq
    before = {name: entry.used for name, entry in client.usage().items()}
    with refused(errno.EINVAL):
        near.register(near.buffer.extent(), near.buffer.extent(0, 5 * PAGE))
    with refused(errno.EINVAL):
        near.create_qp(cap={"max_send_wr": 1, "max_send_sge": 1000})
    assert {name: entry.used for name, entry in client.usage().items()} == before


def test_the_ceiling_holds_under_a_larger_quota():
    with (Daemon("[quota]\npds = unlimited\n[ceilings]\npds = 5\n") as daemon,
          Connection(daemon.socket) as client):
        context = Endpoint(client).context
        handles, refusal = fill(lambda: client.alloc_pd(handle=context))
        assert len(handles) == 5
        assert re.search(r"\bpds\b", refusal.reason) and "ceiling" in refusal.reason
        assert client.query_device(handle=context).max_pd == 5


def test_device_queries_are_clamped_to_the_quota(device):
    limits = {"qp": 11, "cq": 12, "mr": 13, "pd": 14, "mw": 15, "ah": 16, "srq": 17}
    config = "".join(f"{kind}s = {limit}\n" for kind, limit in limits.items())
    with (Daemon(f"[quota]\n{config}registered_bytes = 2 MiB\nmulticast_groups = 4\n") as daemon,
          Connection(daemon.socket) as client):
        attr = client.query_device(handle=Endpoint(client, device).context)
        assert {kind: getattr(attr, f"max_{kind}") for kind in limits} == limits
        assert (attr.max_mr_size, attr.max_mcast_grp) == (2**21, 4)


def test_the_defaults_leave_room_for_a_real_job(client, near):
    assert near.register(Buffer(client, 2**32).extent()).handle
    for _ in range(2000):
        near.create_qp()
    usage = client.usage()
    assert (usage["qps"].used, usage["registered_bytes"].used) == (2000, 2**32)
    assert all(entry.limit < 2**64 - 1 for entry in usage.values())
