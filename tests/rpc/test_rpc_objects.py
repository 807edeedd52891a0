"""Devices, and making objects of every kind."""

import errno
import os

import pytest

from harness.clients import await_alone
from harness.rpc import Connection, details, kind_name, refused
from harness.verbs import IOVA, PAGE, Access, Buffer, Endpoint, QpState, QpType

PORT_ACTIVE = 4


def test_a_device_is_listed_and_answers_queries(daemon, device):
    with Connection(daemon.socket) as client:
        listed = {entry.name: entry for entry in client.listing("devices")}[device]
        assert not listed.unsupported
        assert (listed.kernel_index == -1) == (device == "soft0")

        endpoint = Endpoint(client, device)
        attr = client.query_device(handle=endpoint.context)
        assert attr.node_guid == listed.guid != 0
        assert attr.phys_port_cnt == 1 and attr.max_qp >= 1000 and attr.max_sge >= 16

        port = {"context": endpoint.context, "port_num": 1}
        assert client.query_port(**port).state == PORT_ACTIVE
        assert client.query_pkey(index=0, **port) == 0xffff
        gid = client.query_gid(index=endpoint.gid_index, **port).gid
        assert len(gid) == 16 and any(gid)


def test_every_kind_is_listed_with_its_owner_and_what_it_uses(client, near):
    made = near.create_one_of_each()
    names = {handle: kind for kind, handle in made.items()}
    listed = client.listing("objects", client=client.id)
    assert {item.handle: kind_name(item.kind) for item in listed} == names
    assert {kind_name(handle >> 59) for handle in names} == set(made)
    assert len({handle & (2**22 - 1) for handle in names}) == len(made)

    assert {names[item.handle]: names.get(item.owner) for item in listed} == {
        "context": None, "buffer": None,
        **dict.fromkeys(["pd", "channel", "cq", "xrcd"], "context"),
        **dict.fromkeys(["mr", "mw", "ah", "srq", "qp"], "pd"),
    }
    uses = {names[item.handle]: {names[used] for used in item.uses} for item in listed if item.uses}
    assert uses == {"cq": {"channel"}, "mr": {"buffer"}, "qp": {"cq"}}
    (mr,) = (details(item) for item in listed if item.handle == made["mr"])
    assert (mr["lkey"], mr["rkey"]) == (near.mr.lkey, near.mr.rkey)


def test_regions_and_windows_have_keys_of_their_own(client, near):
    windows = [client.alloc_mw(pd=near.pd, type=kind) for kind in (1, 2)]
    made = [near.mr, near.register(near.buffer.extent()), *windows]
    assert len({item.rkey for item in made}) == 4


def test_a_qp_reports_what_it_was_given(client, near, far):
    assert client.query_qp(handle=near.qp.handle).qp_state == QpState.RESET
    near.connect(far)
    attr = client.query_qp(handle=near.qp.handle)
    assert (attr.qp_state, attr.dest_qp_num) == (QpState.RTS, far.qp.number)
    assert (attr.cap.max_send_wr, attr.cap.max_recv_sge, attr.min_rnr_timer) == (16, 2, 12)
    assert attr.ah_attr.dgid == near.path()["dgid"]


def test_an_srq_reports_its_size_and_limit(client, near):
    srq = client.create_srq(pd=near.pd, attr={"max_wr": 8, "max_sge": 2}).handle
    assert client.post_recv(queue=srq, requests=[{"wr_id": n} for n in range(5)]) == 5
    client.modify_srq(srq=srq, srq_limit=3)
    attr = client.query_srq(handle=srq)
    assert (attr.max_wr, attr.max_sge, attr.srq_limit) == (8, 2, 3)


@pytest.mark.parametrize("offset, length", [
    (0, 1), (1, 7), (PAGE - 1, 2), (PAGE + 13, 2 * PAGE + 5), (4 * PAGE - 1, 1),
])
def test_a_region_covers_exactly_its_part_of_the_buffer(client, near, offset, length):
    before = os.urandom(4 * PAGE)
    near.buffer.memory[:] = before
    mr = near.register(near.buffer.extent(offset, length)).handle
    assert client.read_mr(mr=mr, length=length) == before[offset:offset + length]

    skipped = length // 2
    data = os.urandom(length - skipped)
    client.write_mr(mr=mr, offset=skipped, data=data)
    assert near.buffer.memory[:] == before[:offset + skipped] + data + before[offset + length:]


def test_a_region_joins_extents_of_several_buffers(client, near):
    first, second = near.buffer, Buffer(client)
    mr = near.register(first.extent(3 * PAGE + 10), second.extent(PAGE, PAGE), first.extent(0, 20))
    data = os.urandom(2 * PAGE + 10)
    client.write_mr(mr=mr.handle, data=data)
    assert first.memory[3 * PAGE + 10:] + second.memory[PAGE:2 * PAGE] + first.memory[:20] == data
    assert client.read_mr(mr=mr.handle, offset=PAGE - 12, length=4) == data[PAGE - 12:PAGE - 8]

    client.destroy(handle=second.handle)
    with refused(errno.ESTALE):
        client.read_mr(mr=mr.handle, length=1)


def test_a_region_may_be_empty(client, near):
    mr = client.reg_mr(pd=near.pd).handle
    assert client.read_mr(mr=mr) == b""
    with refused(errno.EINVAL):
        client.read_mr(mr=mr, length=1)


def test_a_region_has_at_most_1024_extents(client, near):
    page = near.buffer.extent(0, PAGE)
    mr = near.register(*[page] * 1024).handle
    client.write_mr(mr=mr, offset=1023 * PAGE, data=b"last")
    assert near.buffer.memory[:4] == b"last"
    with refused(errno.EINVAL, 1024):
        near.register(*[page] * 1025)


def test_a_transfer_has_at_most_64_kib(client, near):
    mr = near.register(Buffer(client, 2**17).extent(), access=Access.LOCAL_WRITE, iova=IOVA).handle
    data = os.urandom(65536)
    client.write_mr(mr=mr, offset=3, data=data)
    assert client.read_mr(mr=mr, offset=3, length=65536) == data
    with refused(errno.EINVAL, 65536):
        client.read_mr(mr=mr, length=65537)


def open_domain(endpoint, path, **flags):
    with path.open("ab") as file:
        return endpoint.connection.open_xrcd(context=endpoint.context, fd=file.fileno(),
                                             **flags).handle


def create_target(endpoint, xrcd):
    return endpoint.connection.create_qp(qp_type=QpType.XRC_RECV, xrcd=xrcd).number


def test_a_domain_is_shared_by_inode(client, near, far, tmp_path):
    target = create_target(near, open_domain(near, tmp_path / "a", create=True, exclusive=True))
    os.link(tmp_path / "a", tmp_path / "link")
    shared = open_domain(far, tmp_path / "link")
    assert far.connection.open_qp(xrcd=shared, qp_num=target).number == target

    other_file = open_domain(far, tmp_path / "b", create=True)
    private = far.connection.open_xrcd(context=far.context, create=True).handle
    for xrcd in (other_file, private):
        with refused((errno.EINVAL, errno.ENOENT)):
            far.connection.open_qp(xrcd=xrcd, qp_num=target)


def test_create_and_exclusive_work_as_in_the_kernel(client, near, far, tmp_path):
    with refused(errno.EAGAIN, "O_CREAT"):
        open_domain(near, tmp_path / "a")
    open_domain(near, tmp_path / "a", create=True)
    with refused(errno.EINVAL, "O_EXCL"):
        open_domain(far, tmp_path / "a", create=True, exclusive=True)
    with refused((errno.EINVAL, errno.EAGAIN)):
        client.open_xrcd(context=near.context)


def test_a_domain_lives_until_its_last_holder_goes(client, near, far, tmp_path):
    path = tmp_path / "a"
    target = create_target(far, open_domain(far, path, create=True))
    xrcd = open_domain(near, path)
    client.open_qp(xrcd=xrcd, qp_num=target)
    far.connection.close()
    await_alone(client)

    assert client.open_qp(xrcd=xrcd, qp_num=target).number == target
    client.destroy(handle=xrcd)
    with refused(errno.EAGAIN):
        open_domain(near, path)
