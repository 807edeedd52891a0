/* UC, UD, address handles and multicast. */
#include "tests/conformance/suite.h"

#include <endian.h>

enum {
    MULTICAST_QPN = 0xffffff
};

CASE(uc_sends_and_writes)
{
    uint64_t wr_id;

    connect_new(IBV_QPT_UC);
    exchange(near, far, 0, 3000);
    wr_id = receive(far, PAGE, 8);
    SUCCEEDS(near, post(near, PAGE, 8, WR(SEND_WITH_IMM, .imm_data = 7)));
    assert_int_equal(RECEIVES(far, wr_id, 8).imm_data, 7);
    wr_id = receive(far, 0, 0);
    SUCCEEDS(near, post(near, PAGE + 8, 2000, WR(RDMA_WRITE, AT(far, PAGE + 8))));
    SUCCEEDS(near, post(near, PAGE + 2008, 2,
                        WR(RDMA_WRITE_WITH_IMM, AT(far, PAGE + 2008), .imm_data = 9)));
    assert_int_equal(SUCCEEDS(far, wr_id).imm_data, 9);
    COPIED(far, PAGE, near, PAGE, 2010);
}

CASE(uc_drops_what_it_cannot_deliver)
{
    connect_new(IBV_QPT_UC);
    SUCCEEDS(near, post(near, 0, 8, WR(SEND)));
    SUCCEEDS(near, post(near, 0, 8, WR(RDMA_WRITE, KEYED(far, 0, far->mr.rkey ^ 1))));
    NO_COMPLETION(far);
    exchange(near, far, 100, 16);
    destroy(far, far->qp.id);
    SUCCEEDS(near, post(near, 0, 8, WR(SEND)));
}

static struct ibv_wc expect_datagram(struct peer *from, struct peer *to, uint64_t wr_id,
                                     uint32_t length)
{
    struct ibv_wc wc = RECEIVES(to, wr_id, GRH_SIZE + length);

    assert_int_equal(wc.src_qp, from->qp.qp_num);
    ignore_bytes(to, 0, GRH_SIZE);
    COPIED(to, GRH_SIZE, from, 2 * PAGE, length);
    return wc;
}

/* Moves bytes from offset 2 * PAGE to just behind a GRH at offset 0. */
static struct ibv_wc send_datagram(struct peer *from, struct peer *to, uint32_t length,
                                   struct verbsd_send_wr request)
{
    uint64_t wr_id = receive(to, 0, GRH_SIZE + length);

    SUCCEEDS(from, post(from, 2 * PAGE, length, request));
    return expect_datagram(from, to, wr_id, length);
}

CASE(ud_leaves_room_for_the_grh)
{
    verbsd_ah ah = create_ah(near, far->path);
    struct ibv_wc wc;

    connect_new(IBV_QPT_UD);
    send_datagram(near, far, 0, WR(SEND, TO(far, ah)));
    send_datagram(near, far, 9, WR(SEND, TO(far, ah), .send_flags = IBV_SEND_INLINE));
    wc = send_datagram(near, far, near->mtu, WR(SEND_WITH_IMM, TO(far, ah), .imm_data = 5));
    assert_int_equal(wc.wc_flags,
                     IBV_WC_WITH_IMM | (on_this_device(DATAGRAM_GRH) ? IBV_WC_GRH : 0));
    assert_int_equal(wc.imm_data, 5);
    assert_int_equal(wc.slid, near->path.dlid);
}

CASE(the_grh_names_both_ends)
{
    const struct ibv_grh *grh = (void *)far->memory;
    struct ibv_wc wc;

    connect_new(IBV_QPT_UD);
    far->path.is_global = true;
    far->path.grh.traffic_class = 0x28;
    wc = send_datagram(near, far, 16, WR(SEND, TO(far, create_ah(near, far->path))));
    assert_true(wc.wc_flags & IBV_WC_GRH);
    if (on_this_device(LINK_LAYER) == IBV_LINK_LAYER_ETHERNET) {
        /* An IPv4 header fills the last 20 bytes. */
        assert_memory_equal(far->memory + 20, "\x45\x28", 2);
        assert_memory_equal(far->memory + 32, near->gid.raw + 12, 4);
        assert_memory_equal(far->memory + 36, far->gid.raw + 12, 4);
        return;
    }
    assert_int_equal(be32toh(grh->version_tclass_flow) >> 20, 0x628);
    assert_int_equal(grh->next_hdr, 0x1b);
    assert_memory_equal(&grh->sgid, &near->gid, sizeof(grh->sgid));
    assert_memory_equal(&grh->dgid, &far->gid, sizeof(grh->dgid));
}

CASE(a_completion_gives_the_way_back)
{
    connect_new(IBV_QPT_UD);
    for (int global = far->path.is_global; global <= 1; global++) {
        struct ibv_wc wc;
        verbsd_ah back;

        far->path.is_global = global;
        wc = send_datagram(near, far, 16, WR(SEND, TO(far, create_ah(near, far->path))));
        OK(verbsd_create_ah_from_wc(far->connection, far->pd, PORT, &wc, (void *)far->memory,
                                    &back));
        wc = send_datagram(far, near, 32, WR(SEND, TO(near, back)));
        assert_int_equal(!!(wc.wc_flags & IBV_WC_GRH), global);
    }
}

CASE(ud_drops_what_it_cannot_deliver)
{
    verbsd_ah ah = create_ah(near, far->path);
    struct verbsd_send_wr request;
    uint64_t wr_id;

    connect_new(IBV_QPT_UD);
    request = WR(SEND, TO(far, ah));
    SUCCEEDS(near, post(near, 0, 1, request));
    NO_COMPLETION(far);

    wr_id = receive(far, 0, 100);
    request.remote_qkey = QKEY + 1;
    SUCCEEDS(near, post(near, 0, 2, request));
    SUCCEEDS(near, post(near, 0, 3, WR(SEND, .ah = ah, .remote_qpn = 0xfffffe)));
    SUCCEEDS(near, post(near, 2 * PAGE, 4, WR(SEND, TO(far, ah))));
    expect_datagram(near, far, wr_id, 4);
}

CASE(a_qkey_with_its_top_bit_set_means_the_senders_own)
{
    struct verbsd_send_wr request;
    uint64_t wr_id;

    connect_new(IBV_QPT_UD);
    request = WR(SEND, TO(far, create_ah(near, far->path)));
    request.remote_qkey = 1U << 31;
    wr_id = receive(far, 0, 100);
    SUCCEEDS(near, post(near, 2 * PAGE, 8, request));
    if (on_this_device(CONTROLLED_QKEY))
        expect_datagram(near, far, wr_id, 8);
    NO_COMPLETION(far);
}

CASE(a_datagram_over_the_mtu_is_not_sent)
{
    connect_new(IBV_QPT_UD);
    receive(far, 0, 2 * near->mtu);
    COMPLETES(near, post(near, 0, near->mtu + 1, WR(SEND, TO(far, create_ah(near, far->path)))),
              on_this_device(OVERSIZED_DATAGRAM));
    NO_COMPLETION(far);
}

CASE(a_ud_receive_needs_room_for_the_grh)
{
    uint64_t wr_id;

    connect_new(IBV_QPT_UD);
    wr_id = receive(far, 0, GRH_SIZE + 7);
    SUCCEEDS(near, post(near, 0, 8, WR(SEND, TO(far, create_ah(near, far->path)))));
    COMPLETES(far, wr_id, on_this_device(SHORT_RECEIVE));
    ignore_bytes(far, 0, GRH_SIZE + 7);
}

CASE(an_address_handle_may_go_once_its_send_is_posted)
{
    verbsd_ah ah = create_ah(near, far->path);
    uint64_t send, wr_id;

    connect_new(IBV_QPT_UD);
    wr_id = receive(far, 0, 100);
    send = post(near, 2 * PAGE, 8, WR(SEND, TO(far, ah)));
    GIVES(1, destroy(near, ah.id));
    SUCCEEDS(near, send);
    expect_datagram(near, far, wr_id, 8);
    GIVES(-ESTALE, verbsd_post_send(near->connection, near->qp, &WR(SEND, TO(far, ah)), NULL));
}

CASE(bad_address_handles_are_refused)
{
    struct ibv_ah_attr path = far->path;
    verbsd_ah ah;

    path.port_num = near->limits.phys_port_cnt + 1;
    GIVES(-EINVAL, verbsd_create_ah(near->connection, near->pd, &path, &ah));
}

CASE(a_failed_send_stops_the_send_queue)
{
    for (enum ibv_qp_type type = IBV_QPT_UC; type <= IBV_QPT_UD; type++) {
        struct verbsd_send_wr request;
        uint64_t bad, behind, wr_id;

        connect_new(type);
        request = WR(SEND, TO(far, create_ah(near, far->path)));
        bad = post(near, MEMORY_SIZE - 1, 2, request);
        behind = post(near, 0, 1, request);
        COMPLETES(near, bad, IBV_WC_LOC_PROT_ERR);
        COMPLETES(near, behind, IBV_WC_WR_FLUSH_ERR);
        await_state(near, on_this_device(STATE_AFTER_SEND_ERROR));
        if (state_of(near) == IBV_QPS_ERR)
            continue;

        /* In SQE it still receives, and may go back to RTS. */
        if (type == IBV_QPT_UD)
            send_datagram(far, near, 8, WR(SEND, TO(near, create_ah(far, near->path))));
        else
            exchange(far, near, PAGE, 8);
        OK(set_state(near, IBV_QPS_RTS));
        wr_id = receive(far, 0, 100);
        SUCCEEDS(near, post(near, 0, 0, request));
        SUCCEEDS(far, wr_id);
        ignore_bytes(far, 0, GRH_SIZE);
    }
}

static void send_to_group(union ibv_gid group, uint32_t length)
{
    struct ibv_ah_attr path = near->path;

    leave_out_of_survey("a multicast would leave the port");
    path.is_global = true;
    path.grh.dgid = group;
    path.dlid = MULTICAST_LID;
    SUCCEEDS(near, post(near, 2 * PAGE, length,
                        WR(SEND, .ah = create_ah(near, path), .remote_qpn = MULTICAST_QPN,
                           .remote_qkey = QKEY)));
}

static void expect_multicast(struct peer *member, uint64_t wr_id, uint32_t length)
{
    if (on_this_device(MULTICAST_LOOPBACK))
        assert_true(expect_datagram(near, member, wr_id, length).wc_flags & IBV_WC_GRH);
    NO_COMPLETION(member);
}

CASE(multicast_reaches_each_member_once)
{
    union ibv_gid group = multicast_group(1);
    uint64_t far_first, far_second, third_first;

    connect_new(IBV_QPT_UD);
    open_peer(third, NULL);
    create_qp(third, usual_qp(third, IBV_QPT_UD));
    bring_to(third, near, IBV_QPS_RTR);
    OK(verbsd_attach_mcast(far->connection, far->qp, &group, MULTICAST_LID));
    OK(verbsd_attach_mcast(far->connection, far->qp, &group, MULTICAST_LID));
    OK(verbsd_attach_mcast(third->connection, third->qp, &group, MULTICAST_LID));
    far_first = receive(far, 0, 100);
    far_second = receive(far, 0, 100);
    third_first = receive(third, 0, 100);
    receive(third, 0, 100);
    receive(near, 0, 100);

    send_to_group(multicast_group(2), 10);
    send_to_group(group, 20);
    expect_multicast(far, far_first, 20);
    expect_multicast(third, third_first, 20);

    OK(verbsd_detach_mcast(third->connection, third->qp, &group, MULTICAST_LID));
    send_to_group(group, 30);
    expect_multicast(far, far_second, 30);
    NO_COMPLETION(third);
    NO_COMPLETION(near);
}

CASE(only_ud_joins_and_only_members_leave)
{
    union ibv_gid group = multicast_group(1);

    connect_new(IBV_QPT_RC);
    GIVES(-EINVAL, verbsd_attach_mcast(far->connection, far->qp, &group, MULTICAST_LID));
    connect_new(IBV_QPT_UD);
    GIVES(-EINVAL, verbsd_attach_mcast(far->connection, far->qp, &far->gid, MULTICAST_LID));
    GIVES(-EINVAL, verbsd_detach_mcast(far->connection, far->qp, &group, MULTICAST_LID));
    OK(verbsd_attach_mcast(far->connection, far->qp, &group, MULTICAST_LID));
    GIVES(-EBUSY, verbsd_destroy(far->connection, far->qp.id, VERBSD_NO_CASCADE, NULL));
    GIVES(1, destroy(far, far->qp.id));
    send_to_group(group, 8);
}
