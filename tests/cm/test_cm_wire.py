"""A RoCE device against a scripted peer. To the device, a message that is ignored was lost."""

import contextlib

import pytest
from cm_peer import (DREP, DREQ, MRA, PEER_ID, PEER_PORT, PEER_PSN, PEER_QP, REJ, REP, REQ, RTU,
                     SIDR_REP, SIDR_REQ, TRANSACTION, Peer, gid, ip_header, number, reply, words)
from harness import Daemon, build_path, wait_until
from harness.cm import UDP, Event, Option, pair_of
from harness.network import free_address
from harness.verbs import Endpoint, QpState

OWN_QP = 0x123456


@pytest.fixture(scope="module")
def daemon():
    with Daemon(soft="off", roce=free_address(), arguments=["--no-host-devices"]) as running:
        yield running


@pytest.fixture
def peer(daemon):
    with contextlib.closing((scripted := Peer(daemon.roce)).socket):
        yield scripted


def drops(daemon):
    return daemon.status()["links"]["roce0"]["drops"]


def call(client, peer, **options):
    caller = client.route_to(peer.address, 7471, **options)
    caller.shake("connect", qp_num=OWN_QP)
    return caller


def connect(client, peer):
    """Gives the id, and its communication id."""
    caller = call(client, peer)
    own_id = number(peer.expect(REQ), 0)
    peer.send(REP, reply(own_id))
    caller.expect(Event.CONNECT_RESPONSE)
    caller.call("establish")
    peer.expect(RTU)
    return caller, own_id


def test_the_calling_end_with_req_and_rtu_lost(daemon, client, peer):
    caller = client.create_id().set(Option.TOS, 32).route_to(peer.address, 7471)
    caller.shake("connect", qp_num=OWN_QP, responder_resources=4, initiator_depth=3, retry_count=6,
                 rnr_retry_count=2, flow_control=1, srq=1, private_data=b"hello")
    request = peer.expect(REQ)
    assert peer.expect(REQ) == request
    own_id = number(request, 0)
    assert number(request, 8, 8) == 0x106 << 16 | 7471
    assert request[32:44] == words(OWN_QP << 8 | 4, 3, 18 << 3 | 1)
    assert request[47:56] == bytes([18 << 3 | 6, 255, 255, 5 << 4 | 2, 0xf8, 255, 255, 255, 255])
    assert request[56:88] == gid(daemon.roce) + gid(peer.address)
    assert request[92:96] == bytes([32, 64, 0, 17 << 3])
    assert request[140:182] == ip_header(daemon.roce, caller.port, peer.address) + b"hello\0"

    peer.send(REP, reply(own_id))
    answer = caller.expect(Event.CONNECT_RESPONSE).param
    assert (answer.qp_num, answer.initiator_depth, answer.responder_resources) == (PEER_QP, 3, 4)
    rtr, rts = (caller.call("init_qp_attr", qp_state=state).attr
                for state in (QpState.RTR, QpState.RTS))
    assert (rtr.rq_psn, rts.sq_psn, rts.rnr_retry) == (number(request, 44, 3), PEER_PSN, 5)
    peer.send(REP, reply(own_id))
    assert peer.expect(MRA)[:10] == words(own_id, PEER_ID) + bytes([1 << 6, 24 << 3])
    caller.call("establish")
    assert peer.expect(RTU)[:8] == words(own_id, PEER_ID)
    peer.send(REP, reply(own_id))
    peer.expect(RTU)
    assert client.poll() is None


def test_the_listening_end_with_rep_and_drep_lost(server, peer):
    request = peer.request(server.listen("0.0.0.0").port)
    peer.send(REQ, request)
    accepted, event = server.take_request()
    assert pair_of(event.route.destination) == (peer.address, PEER_PORT)
    assert event.param.private_data == b"hello".ljust(56, b"\0")
    context = Endpoint(server.connection, "roce0").context
    most = server.connection.query_device(handle=context).max_qp_rd_atom
    assert (event.param.initiator_depth, event.param.responder_resources) == (2, most)
    rtr, rts = (accepted.call("init_qp_attr", qp_state=state).attr
                for state in (QpState.RTR, QpState.RTS))
    assert (rtr.path_mtu, rtr.dest_qp_num) == (3, PEER_QP)
    assert (rts.sq_psn, rts.timeout, rts.retry_cnt, rts.rnr_retry) == (PEER_PSN, 19, 6, 5)
    for _ in range(2):
        peer.send(REQ, request)
        assert peer.expect(MRA)[4:9] == words(PEER_ID) + b"\0"

    accepted.shake("accept", qp_num=OWN_QP, responder_resources=7, initiator_depth=2,
                   rnr_retry_count=3, private_data=b"welcome")
    answer = peer.expect(REP)
    assert peer.expect(REP) == answer and peer.transaction == TRANSACTION
    assert answer[4:28] == words(PEER_ID, 0, OWN_QP << 8, 0, rtr.rq_psn << 8, 0x07020060)
    assert answer[36:43] == b"welcome"
    peer.send(RTU, words(PEER_ID, number(answer, 0)))
    accepted.expect(Event.ESTABLISHED)
    for _ in range(2):
        peer.send(DREQ, words(PEER_ID, number(answer, 0), OWN_QP << 8))
        assert peer.expect(DREP)[:8] == answer[:8]
    accepted.expect(Event.DISCONNECTED)
    accepted.destroy()
    peer.send(REQ, request)
    assert number(peer.expect(REJ), 10, 2) == 10
    assert server.poll() is None


def test_a_lost_dreq_is_repeated_even_for_a_dead_client(client, peer):
    _, own_id = connect(client, peer)
    client.connection.close()
    for _ in range(2):
        assert peer.expect(DREQ)[:12] == words(own_id, PEER_ID, PEER_QP << 8)
    peer.send(DREP, words(PEER_ID, own_id))


def test_disconnects_that_cross(client, peer):
    caller, own_id = connect(client, peer)
    caller.call("disconnect")
    peer.expect(DREQ)
    assert client.poll() is None
    peer.send(DREQ, words(PEER_ID, own_id, OWN_QP << 8))
    peer.expect(DREP)
    caller.expect(Event.DISCONNECTED)


@pytest.mark.parametrize("is_datagram", [False, True])
def test_a_lost_last_answer_is_given_again_after_its_id_went(server, peer, is_datagram):
    if is_datagram:
        asking = SIDR_REQ, peer.lookup(server.listen("0.0.0.0", space=UDP).port)
        step, kind, private_data = "accept", SIDR_REP, 96
    else:
        asking = REQ, peer.request(server.listen("0.0.0.0").port)
        step, kind, private_data = "reject", REJ, 84
    peer.send(*asking)
    asked, _ = server.take_request()
    asked.shake(step, qp_num=OWN_QP, private_data=b"so")
    answer = peer.expect(kind)
    assert answer[private_data:private_data + 2] == b"so"
    if is_datagram:
        assert answer[:24] == words(PEER_ID, 0, OWN_QP << 8) + asking[1][8:16] + words(0x01234567)
    else:
        assert answer[4:12] == words(PEER_ID, 28)
    asked.destroy()
    peer.send(*asking)
    assert peer.expect(kind) == answer
    assert server.poll() is None


def test_a_lost_sidr_req_is_repeated(client, peer):
    caller = call(client, peer, space=UDP)
    request = peer.expect(SIDR_REQ)
    assert peer.expect(SIDR_REQ) == request
    peer.send(SIDR_REP, request[:4] + words(0, PEER_QP << 8) + request[8:16] + words(0x01234567))
    found = caller.expect(Event.ESTABLISHED).param
    assert (found.qp_num, found.qkey) == (PEER_QP, 0x01234567)


def test_a_caller_that_leaves_names_itself_by_its_guid(client, peer):
    call(client, peer).destroy()
    request = peer.expect(REQ)
    assert peer.expect(REJ)[:20] == request[:4] + words(0, 0x80100004) + request[16:24]


def test_a_smaller_mtu_is_taken_when_the_peer_names_it(client, peer):
    caller = call(client, peer)
    first = peer.expect(REQ)
    peer.send(REJ, words(0, number(first, 0), 2 << 16 | 26, 3 << 28))
    while (second := peer.expect(REQ)) == first:
        pass
    assert second[50] >> 4 == 3 and second[:4] != first[:4]
    peer.send(REP, reply(number(second, 0)))
    assert caller.expect(Event.CONNECT_RESPONSE).route.path.mtu == 3


@pytest.mark.parametrize("fault, reason", [
    ({"mtu": 6}, 26), ({"mtu": 0}, 26), ({"transport": 1}, 9), ({"space": 0x13f}, 8),
    ({"source": "127.0.0.1"}, 12)])
def test_bad_requests_are_rejected_and_counted(daemon, server, peer, fault, reason):
    before = drops(daemon)
    peer.send(REQ, peer.request(server.listen("0.0.0.0").port, **fault))
    assert number(peer.expect(REJ), 10, 2) == reason
    assert drops(daemon) == before + 1 and server.poll() is None


def test_only_the_peer_can_end_a_connection(daemon, client, peer):
    caller, own_id = connect(client, peer)
    stranger, before = Peer(daemon.roce), drops(daemon)
    with stranger.socket:
        stranger.send(REJ, words(PEER_ID, own_id, 2 << 30 | 28))
        stranger.send(DREQ, words(PEER_ID, own_id, OWN_QP << 8))
    peer.send(DREQ, words(PEER_ID + 1, own_id, OWN_QP << 8))
    peer.send(DREQ, words(PEER_ID, own_id, OWN_QP + 1 << 8))
    peer.send(0x19, words(PEER_ID, own_id))
    peer.send_mad(b"\1\7\2\3")
    wait_until(lambda: drops(daemon) == before + 6, "the drops")
    assert caller.details["state"] == "connected"


def test_the_backlog_bounds_half_open_connections(server, peer):
    listener = server.listen("0.0.0.0", backlog=2)
    for local_id in 1, 2, 3:
        peer.send(REQ, peer.request(listener.port, local_id=local_id))
    assert peer.expect(REJ)[4:12] == words(3, 28)
    assert listener.details["waiting"] == 2


def test_the_oldest_lingering_connection_makes_room(server, peer):
    port = server.listen("0.0.0.0").port
    for local_id in range(1, 4098):
        peer.send(REQ, peer.request(port, local_id=local_id))
        server.take_request()[0].destroy()
        peer.expect(REJ)
    peer.send(REQ, peer.request(port, local_id=4097))
    peer.expect(REJ)
    assert server.poll() is None
    peer.send(REQ, peer.request(port, local_id=1))
    server.take_request()


def test_timeouts_on_a_clock_that_is_set(cmocka):
    cmocka([build_path("tests/cm/timeouts")])


def test_a_connected_peer_may_call_before_the_server_listens_again(server, peer):
    listener = server.listen("0.0.0.0")
    port = listener.port
    peer.send(REQ, peer.request(port))
    accepted, _ = server.take_request()
    accepted.shake("accept", qp_num=OWN_QP)
    peer.send(RTU, words(PEER_ID, number(peer.expect(REP), 0)))
    accepted.expect(Event.ESTABLISHED)
    listener.destroy()

    peer.send(REQ, peer.request(port, local_id=PEER_ID + 1))
    # Not a port that it is connected to, so this one is refused first.
    peer.send(REQ, peer.request(port + 1, local_id=PEER_ID + 2))
    for refused in PEER_ID + 2, PEER_ID + 1:
        answer = peer.expect(REJ)
        assert (number(answer, 4), number(answer, 10, 2)) == (refused, 8)

    peer.send(REQ, peer.request(port, local_id=PEER_ID + 3))
    peer.send(REQ, peer.request(port + 1, local_id=PEER_ID + 4))
    assert number(peer.expect(REJ), 4) == PEER_ID + 4
    server.listen("0.0.0.0", port)
    assert server.take_request()[1].param.private_data.startswith(b"hello")
