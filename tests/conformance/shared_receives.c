/* Shared receive queues. */
#include "tests/conformance/suite.h"

static void connect_to_srq(verbsd_srq srq, enum ibv_qp_type type)
{
    struct verbsd_qp_attr attr = usual_qp(far, type);

    attr.srq = srq;
    create_qp(near, usual_qp(near, type));
    create_qp(far, attr);
    connect_peers();
}

static void deliver(uint64_t wr_id, size_t offset)
{
    SUCCEEDS(near, post(near, offset, 8, WR(SEND)));
    RECEIVES(far, wr_id, 8);
    COPIED(far, offset, near, offset, 8);
}

static uint32_t limit_of(verbsd_srq srq)
{
    struct ibv_srq_attr attr;

    OK(verbsd_query_srq(far->connection, srq, &attr));
    assert_int_equal(attr.max_wr, QUEUE_DEPTH);
    assert_int_equal(attr.max_sge, 2);
    return attr.srq_limit;
}

CASE(qps_take_receives_in_order)
{
    verbsd_srq srq = create_srq(far);
    verbsd_qp senders[2], receivers[2];
    uint64_t ids[QUEUE_DEPTH];

    settings.rnr_retry = 0;
    for (int i = 0; i < 2; i++) {
        connect_to_srq(srq, IBV_QPT_RC);
        senders[i] = near->qp;
        receivers[i] = far->qp;
    }
    GIVES(-EINVAL, verbsd_post_recv(far->connection, far->qp, &(struct ibv_recv_wr){0}, NULL));
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < QUEUE_DEPTH; i++)
            ids[i] = receive_shared(far, srq, round * PAGE + 8 * i, 8);
        GIVES(-ENOMEM, verbsd_post_srq_recv(far->connection, srq, &(struct ibv_recv_wr){0}, NULL));
        for (int i = 0; i < QUEUE_DEPTH; i++) {
            near->qp = senders[i % 2];
            far->qp = receivers[i % 2];
            deliver(ids[i], round * PAGE + 8 * i);
        }
    }
    COMPLETES(near, post(near, 0, 8, WR(SEND)), IBV_WC_RNR_RETRY_EXC_ERR);
}

CASE(a_chain_stops_at_too_many_entries)
{
    struct ibv_sge list[] = {sge_of(far, 0, 3), sge_of(far, 3, 5), sge_of(far, 8, 1)};
    struct ibv_recv_wr chain[] = {{1, &chain[1], list, 2}, {2, NULL, list, 3}};
    const struct ibv_recv_wr *bad = NULL;
    verbsd_srq srq = create_srq(far);

    connect_to_srq(srq, IBV_QPT_RC);
    GIVES(-EINVAL, verbsd_post_srq_recv(far->connection, srq, chain, &bad));
    assert_ptr_equal(bad, &chain[1]);
    deliver(1, 0);
}

CASE(ud_takes_shared_receives)
{
    verbsd_srq srq = create_srq(far);
    uint64_t wr_id = receive_shared(far, srq, 0, 100);

    connect_to_srq(srq, IBV_QPT_UD);
    SUCCEEDS(near, post(near, 0, 8, WR(SEND, TO(far, create_ah(near, far->path)))));
    RECEIVES(far, wr_id, GRH_SIZE + 8);
    ignore_bytes(far, 0, GRH_SIZE);
    COPIED(far, GRH_SIZE, near, 0, 8);
}

CASE(the_limit_event_comes_once_to_the_owner_only)
{
    verbsd_srq srq = create_srq(far);
    verbsd_context sibling;
    uint64_t ids[5];

    OK(verbsd_open_device(far->connection, device_name, &sibling));
    OK(verbsd_set_user_data(far->connection, srq.id, &srq));
    connect_to_srq(srq, IBV_QPT_RC);
    for (int i = 0; i < 5; i++)
        ids[i] = receive_shared(far, srq, 8 * i, 8);
    GIVES(-EINVAL, verbsd_set_srq_limit(far->connection, srq, 100 * QUEUE_DEPTH));
    OK(verbsd_set_srq_limit(far->connection, srq, 3));
    deliver(ids[0], 0);
    deliver(ids[1], 8);
    expect_no_event(far);
    assert_int_equal(limit_of(srq), 3);

    deliver(ids[2], 16);
    assert_ptr_equal(expect_event(far, IBV_EVENT_SRQ_LIMIT_REACHED, srq.id).user_data, &srq);
    assert_int_equal(limit_of(srq), 0);
    deliver(ids[3], 24);
    expect_no_event(far);

    OK(verbsd_set_srq_limit(far->connection, srq, 1));
    deliver(ids[4], 32);
    expect_event(far, IBV_EVENT_SRQ_LIMIT_REACHED, srq.id);
    expect_no_event(near);
    assert_false(is_readable(sibling.async_fd, 0));
}

CASE(a_failed_qp_leaves_the_receives_to_others)
{
    verbsd_srq srq = create_srq(far);
    uint64_t wr_id = receive_shared(far, srq, 0, 8);

    connect_to_srq(srq, IBV_QPT_RC);
    OK(set_state(far, IBV_QPS_ERR));
    expect_event_if(on_this_device(LAST_WQE_EVENT), far, IBV_EVENT_QP_LAST_WQE_REACHED, far->qp.id);
    NO_COMPLETION(far);
    GIVES(1, destroy(far, far->qp.id));
    connect_to_srq(srq, IBV_QPT_RC);
    deliver(wr_id, 0);
}

CASE(purged_completions_give_their_room_back)
{
    verbsd_srq srq = create_srq(far);

    for (int round = 0; round < 3; round++) {
        connect_to_srq(srq, IBV_QPT_RC);
        for (int i = 0; i < QUEUE_DEPTH; i++) {
            receive_shared(far, srq, 0, 0);
            SUCCEEDS(near, post(near, 0, 0, WR(SEND)));
        }
        GIVES(1, destroy(far, far->qp.id));
        NO_COMPLETION(far);
    }
}
