/* The QP state machine. */
#include "tests/conformance/suite.h"

static int modify(struct ibv_qp_attr attr, unsigned mask)
{
    return verbsd_modify_qp(near->connection, near->qp, &attr, mask);
}

static void walk_states(struct verbsd_qp_attr qp)
{
    /* Those that no step of this transport takes. */
    unsigned foreign = qp.type == IBV_QPT_UD ? IBV_QP_DEST_QPN : IBV_QP_QKEY;

    create_qp(near, qp);
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = attributes_towards(near, state);
        unsigned mask = required_mask(qp.type, state);

        for (unsigned bit = IBV_QP_STATE << 1; bit <= mask; bit <<= 1)
            if (mask & bit)
                GIVES(-EINVAL, modify(attr, mask & ~bit));
        GIVES(-EINVAL, modify(attr, mask | foreign));
        assert_int_equal(state_of(near), state - 1);
        OK(modify(attr, mask));
        assert_int_equal(state_of(near), state);
    }
}

CASE(each_step_needs_each_of_its_attributes)
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++)
        walk_states(usual_qp(near, type));
}

CASE(each_xrc_step_needs_each_of_its_attributes)
{
    struct verbsd_qp_attr target = {.type = IBV_QPT_XRC_RECV};

    GIVES(on_this_device(XRC),
          verbsd_open_xrcd(near->connection, near->context, -1, O_CREAT, &target.xrcd));
    if (on_this_device(XRC) < 0)
        return;
    walk_states(target);
    walk_states(usual_qp(near, IBV_QPT_XRC_SEND));
}

CASE(steps_cannot_be_skipped_or_undone)
{
    static const enum ibv_qp_state forbidden[][2] = {
        {IBV_QPS_RESET, IBV_QPS_RTR}, {IBV_QPS_RESET, IBV_QPS_RTS}, {IBV_QPS_INIT, IBV_QPS_RTS},
        {IBV_QPS_RTR, IBV_QPS_INIT},  {IBV_QPS_RTR, IBV_QPS_RTR},   {IBV_QPS_RTS, IBV_QPS_RTR},
    };

    for (size_t i = 0; i < ARRAY_SIZE(forbidden); i++) {
        enum ibv_qp_state from = forbidden[i][0], to = forbidden[i][1];

        create_qp(near, usual_qp(near, IBV_QPT_RC));
        bring_to(near, near, from);
        GIVES(-EINVAL, modify(attributes_towards(near, to), required_mask(IBV_QPT_RC, to)));
        assert_int_equal(state_of(near), from);
    }
    GIVES(-EINVAL, set_state(near, IBV_QPS_SQE));
    GIVES(-EINVAL, set_state(near, (enum ibv_qp_state)99));
    OK(set_state(near, IBV_QPS_ERR));
    GIVES(-EINVAL, set_state(near, IBV_QPS_RTS));
}

CASE(values_out_of_range_are_refused)
{
    struct ibv_qp_attr attr = attributes_towards(near, IBV_QPS_INIT);

    create_qp(near, usual_qp(near, IBV_QPT_RC));
    attr.port_num = near->limits.phys_port_cnt + 1;
    GIVES(-EINVAL, modify(attr, required_mask(IBV_QPT_RC, IBV_QPS_INIT)));
    step_to(near, near, IBV_QPS_INIT);
    attr = attributes_towards(near, IBV_QPS_RTR);
    attr.path_mtu = (enum ibv_mtu)(IBV_MTU_4096 + 1);
    GIVES(-EINVAL, modify(attr, required_mask(IBV_QPT_RC, IBV_QPS_RTR)));
    step_to(near, near, IBV_QPS_RTR);
    attr = attributes_towards(near, IBV_QPS_RTS);
    attr.timeout = 32;
    GIVES(-EINVAL, modify(attr, required_mask(IBV_QPT_RC, IBV_QPS_RTS)));
    attr.timeout = 31;
    attr.max_rd_atomic = 255;
    GIVES(-EINVAL, modify(attr, required_mask(IBV_QPT_RC, IBV_QPS_RTS)));
}

CASE(a_query_gives_what_was_set)
{
    struct ibv_qp_cap cap = usual_qp(near, IBV_QPT_RC).cap;
    struct ibv_qp_attr attr;

    settings.retry_cnt = 5;
    settings.rnr_retry = 3;
    settings.max_dest_rd_atomic = 8;
    far->path.is_global = true;
    connect_new(IBV_QPT_RC);
    OK(modify((struct ibv_qp_attr){.min_rnr_timer = 21}, IBV_QP_MIN_RNR_TIMER));
    OK(verbsd_query_qp(near->connection, near->qp, &attr));
    assert_int_equal(attr.qp_state, IBV_QPS_RTS);
    assert_int_equal(attr.dest_qp_num, far->qp.qp_num);
    assert_int_equal(attr.path_mtu, settings.path_mtu);
    assert_int_equal(attr.sq_psn, settings.sq_psn);
    assert_int_equal(attr.rq_psn, settings.rq_psn);
    assert_int_equal(attr.qp_access_flags, REMOTE_ACCESS);
    assert_int_equal(attr.port_num, PORT);
    assert_int_equal(attr.timeout, settings.timeout);
    assert_int_equal(attr.retry_cnt, 5);
    assert_int_equal(attr.rnr_retry, 3);
    assert_int_equal(attr.min_rnr_timer, 21);
    assert_int_equal(attr.max_rd_atomic, 4);
    assert_int_equal(attr.max_dest_rd_atomic, 8);
    assert_int_equal(attr.ah_attr.dlid, far->path.dlid);
    assert_memory_equal(&attr.ah_attr.grh.dgid, &far->gid, sizeof(far->gid));
    assert_memory_equal(&attr.cap, &cap, sizeof(cap));
}

CASE(receives_start_at_init_and_sends_at_rts)
{
    uint64_t wr_id;

    create_qp(near, usual_qp(near, IBV_QPT_RC));
    create_qp(far, usual_qp(far, IBV_QPT_RC));
    bring_to(near, far, IBV_QPS_RTS);
    GIVES(-EINVAL, verbsd_post_recv(far->connection, far->qp, &(struct ibv_recv_wr){0}, NULL));
    GIVES(-EINVAL, verbsd_post_send(far->connection, far->qp, &WR(SEND), NULL));
    step_to(far, near, IBV_QPS_INIT);
    wr_id = receive(far, 0, 8);
    GIVES(-EINVAL, verbsd_post_send(far->connection, far->qp, &WR(SEND), NULL));
    step_to(far, near, IBV_QPS_RTR);
    GIVES(-EINVAL, verbsd_post_send(far->connection, far->qp, &WR(SEND), NULL));

    SUCCEEDS(near, post(near, 0, 8, WR(SEND)));
    RECEIVES(far, wr_id, 8);
    COPIED(far, 0, near, 0, 8);
    exchange(near, far, 8, 8);
    expect_event_if(on_this_device(ESTABLISHED_EVENT), far, IBV_EVENT_COMM_EST, far->qp.id);
}

CASE(a_reset_drops_work_and_the_qp_starts_afresh)
{
    connect_new(IBV_QPT_RC);
    for (int round = 0; round < 3; round++) {
        /* Both queues are left full: the sends find no receive. */
        for (int i = 0; i < QUEUE_DEPTH; i++) {
            receive(near, PAGE, 8);
            post(near, PAGE, 8, WR(SEND));
        }
        if (round == 1)
            OK(set_state(near, IBV_QPS_ERR));
        OK(set_state(near, IBV_QPS_RESET));
        OK(set_state(far, IBV_QPS_RESET));
        NO_COMPLETION(near);
        connect_peers();
        exchange(near, far, 16 * round, 8);
        exchange(far, near, 16 * round + 8, 8);
    }
}

CASE(only_a_reliable_qp_changes_its_port_in_sqd)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1, .port_num = PORT};

    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UD; type++) {
        create_qp(near, usual_qp(near, type));
        bring_to(near, near, IBV_QPS_RTS);
        OK(modify(attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
        expect_event(near, IBV_EVENT_SQ_DRAINED, near->qp.id);
        GIVES(type == IBV_QPT_RC ? 0 : -EINVAL, modify(attr, IBV_QP_STATE | IBV_QP_PORT));
    }
}

CASE(sqd_holds_sends_until_rts)
{
    struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = true};
    uint64_t held;

    connect_new(IBV_QPT_RC);
    exchange(near, far, 0, 8);
    OK(modify(drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
    expect_event(near, IBV_EVENT_SQ_DRAINED, near->qp.id);
    held = post(near, 8, 8, WR(RDMA_WRITE, AT(far, 8)));
    NO_COMPLETION(near);
    check_all_memory();
    exchange(far, near, 16, 8);

    OK(set_state(near, IBV_QPS_RTS));
    if (!on_this_device(RESUMES_AFTER_SQD)) {
        NO_COMPLETION(near);
        post_as_is(near, WR(RDMA_WRITE));
    }
    SUCCEEDS(near, held);
    COPIED(far, 8, near, 8, 8);
    expect_no_event(far);
}
