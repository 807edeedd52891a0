"""UD multicast, as IP multicast between network namespaces."""

import contextlib
import errno
import ipaddress

import pytest

from harness import Daemon, run, wait_until
from harness.network import ROCE, network
from harness.rpc import Connection, refused
from harness.verbs import Endpoint, Opcode

GRH_BYTES = 40
MULTICAST_QP = 0xffffff


def gid(text):
    return ipaddress.IPv6Address(text).packed


def routes_multicast(host):
    return "ff00::/8" in run([*host.prefix, "ip", "-6", "route", "show", "table", "local"]).stdout


def member(stack, daemon):
    end = Endpoint(stack.enter_context(Connection(daemon.socket)), ROCE)
    end.bring_up_ud()
    return end


def attach(end, group):
    end.connection.attach_mcast(qp=end.qp.handle, gid=group, lid=0)


def send(end, group, length):
    path = end.path(dgid=group)
    end.post_send(Opcode.SEND, end.sge(0, length), remote_qpn=MULTICAST_QP,
                  ah=end.connection.create_ah(pd=end.pd, attr=path).handle)
    assert end.completion().status == 0


@pytest.mark.parametrize("family, groups", [
    ("address", ["::ffff:239.1.1.1", "::ffff:239.1.1.2"]), ("address6", ["ff0e::1", "ff0e::2"])])
def test_a_datagram_reaches_the_members_of_its_group_on_every_host(family, groups):
    first, second = map(gid, groups)
    with network() as hosts, contextlib.ExitStack() as stack:
        wait_until(lambda: all(map(routes_multicast, hosts)), "the link to come up")
        near, far = (stack.enter_context(Daemon(roce=getattr(host, family), wrapper=host.prefix))
                     for host in hosts)
        sender = member(stack, near)
        members = [member(stack, daemon) for daemon in (near, far, far)]
        outsider = member(stack, far)
        for end in *members, outsider:
            attach(end, second if end is outsider else first)
            end.post_recv(end.sge(0, 200))

        send(sender, first, 16)
        assert [end.completion().byte_len for end in members] == [GRH_BYTES + 16] * 3
        send(sender, second, 24)
        assert outsider.completion().byte_len == GRH_BYTES + 24


def test_groups_are_checked_and_bounded():
    with (network() as (host, _), Daemon(roce=host.address, wrapper=host.prefix) as daemon,
          contextlib.ExitStack() as stack):
        end = member(stack, daemon)
        with refused(errno.EINVAL, "not a multicast address"):
            attach(end, gid("::ffff:192.0.2.2"))
        with refused(errno.EOPNOTSUPP, "IPv4"):
            attach(end, gid("ff0e::1"))
        for index in range(32):
            attach(end, gid(f"::ffff:239.1.1.{index}"))
        with refused(errno.ENOMEM, "32 groups"):
            attach(end, gid("::ffff:239.1.2.1"))
        end.connection.detach_mcast(qp=end.qp.handle, gid=gid("::ffff:239.1.1.0"), lid=0)
        attach(end, gid("::ffff:239.1.2.1"))
