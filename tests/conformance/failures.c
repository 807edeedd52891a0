/* Errors on RC, as each end sees them; retries; flushing. */
#include "tests/conformance/suite.h"

enum {
    START = 1000,
    LENGTH = 96
};

/* On new QPs: the request fails at `near`, and `far` never hears of it. */
static void fail_locally(struct ibv_sge sge, struct verbsd_send_wr request,
                         enum ibv_wc_status status)
{
    connect_new(IBV_QPT_RC);
    receive(far, 0, PAGE);
    request.sg_list = &sge;
    request.num_sge = 1;
    /* Unsignaled: a failure completes anyway. */
    COMPLETES(near, post_as_is(near, request), status);
    await_state(near, IBV_QPS_ERR);
    NO_COMPLETION(far);
    assert_int_equal(state_of(far), IBV_QPS_RTS);
}

CASE(a_bad_lkey)
{
    struct ibv_sge sge = sge_of(near, 0, 8);

    sge.lkey ^= 1;
    fail_locally(sge, WR(SEND), IBV_WC_LOC_PROT_ERR);
    fail_locally(sge, WR(RDMA_WRITE, AT(far, 0)), IBV_WC_LOC_PROT_ERR);
    fail_locally(sge, WR(RDMA_READ, AT(far, 0)), IBV_WC_LOC_PROT_ERR);
    fail_locally(sge, WR(ATOMIC_FETCH_AND_ADD, AT(far, 0)), IBV_WC_LOC_PROT_ERR);
}

CASE(the_responder_acts_before_a_bad_lkey_shows)
{
    const uint64_t before = 5, after = 6;
    const enum ibv_wc_status status = on_this_device(BOTH_KEYS_BAD);
    struct ibv_sge sge = sge_of(near, 0, 8);

    sge.lkey ^= 1;
    store(far, 0, &before, sizeof(before));
    fail_locally(sge, WR(ATOMIC_FETCH_AND_ADD, AT(far, 0), .compare_add = 1), IBV_WC_LOC_PROT_ERR);
    HOLDS(far, 0, status == IBV_WC_REM_ACCESS_ERR ? &after : &before, sizeof(after));
    for (int atomic = 0; atomic < 2; atomic++) {
        struct verbsd_send_wr request =
            WR(RDMA_READ, KEYED(far, 0, far->mr.rkey ^ 1), .sg_list = &sge, .num_sge = 1);

        request.opcode = atomic ? IBV_WR_ATOMIC_CMP_AND_SWP : IBV_WR_RDMA_READ;
        connect_new(IBV_QPT_RC);
        COMPLETES(near, post_as_is(near, request), status);
    }
}

CASE(an_lkey_of_another_client_or_pd_or_a_dead_one)
{
    struct ibv_sge sge = sge_of(near, 0, 8);
    verbsd_pd pd;
    verbsd_mr mr;

    fail_locally(sge_of(far, 0, 8), WR(SEND), IBV_WC_LOC_PROT_ERR);
    OK(verbsd_alloc_pd(near->connection, near->context, &pd));
    OK(verbsd_reg_mr(near->connection, pd, near->memory, 8, ALL_ACCESS, &mr));
    fail_locally((struct ibv_sge){sge.addr, 8, mr.lkey}, WR(SEND), IBV_WC_LOC_PROT_ERR);
    GIVES(1, destroy(near, near->mr.id));
    fail_locally(sge, WR(SEND), IBV_WC_LOC_PROT_ERR);
}

CASE(an_entry_outside_its_region)
{
    near->mr = register_range(near, START, LENGTH, ALL_ACCESS);
    fail_locally(sge_of(near, START - 1, 2), WR(SEND), IBV_WC_LOC_PROT_ERR);
    fail_locally(sge_of(near, START, LENGTH + 1), WR(SEND), IBV_WC_LOC_PROT_ERR);
    fail_locally((struct ibv_sge){UINT64_MAX - 3, 8, near->mr.lkey}, WR(SEND), IBV_WC_LOC_PROT_ERR);
}

CASE(a_read_into_a_read_only_region)
{
    near->mr = register_range(near, 0, 8, 0);
    fail_locally(sge_of(near, 0, 8), WR(RDMA_READ, AT(far, 0)), IBV_WC_LOC_PROT_ERR);
}

/* On new QPs: `far` refuses the request, and both QPs fail. */
static void fail_remotely(uint32_t length, struct verbsd_send_wr request, enum ibv_wc_status status)
{
    uint64_t waiting;

    connect_new(IBV_QPT_RC);
    waiting = receive(far, 0, 8);
    COMPLETES(near, post(near, 0, length, request), status);
    COMPLETES(far, waiting, IBV_WC_WR_FLUSH_ERR);
    await_state(near, IBV_QPS_ERR);
    await_state(far, IBV_QPS_ERR);
    expect_event_if(on_this_device(RESPONDER_EVENTS), far,
                    status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR
                                                    : IBV_EVENT_QP_REQ_ERR,
                    far->qp.id);
    expect_no_event(near);
}

static const struct {
    enum ibv_wr_opcode opcode;
    unsigned right;
} remote_operations[] = {
    {IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE},
    {IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ},
    {IBV_WR_ATOMIC_CMP_AND_SWP, IBV_ACCESS_REMOTE_ATOMIC},
    {IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC},
};

static struct verbsd_send_wr remote_operation(size_t index, size_t offset, uint32_t rkey)
{
    return (struct verbsd_send_wr){
        .opcode = remote_operations[index].opcode, KEYED(far, offset, rkey), .compare_add = 1};
}

CASE(a_bad_rkey)
{
    for (size_t i = 0; i < ARRAY_SIZE(remote_operations); i++)
        fail_remotely(8, remote_operation(i, 0, far->mr.rkey ^ 1), IBV_WC_REM_ACCESS_ERR);
}

CASE(an_rkey_of_another_pd_or_a_dead_one)
{
    fail_remotely(8, WR(RDMA_WRITE, AT(near, PAGE)), IBV_WC_REM_ACCESS_ERR);
    far->mr = register_range(far, 0, 8, ALL_ACCESS);
    GIVES(1, destroy(far, far->mr.id));
    connect_new(IBV_QPT_RC);
    COMPLETES(near, post(near, 0, 8, WR(RDMA_WRITE, AT(far, 0))), IBV_WC_REM_ACCESS_ERR);
}

CASE(a_target_outside_its_region)
{
    uint32_t rkey = register_range(far, START, LENGTH - 1, ALL_ACCESS).rkey;

    for (size_t i = 0; i < ARRAY_SIZE(remote_operations); i++)
        fail_remotely(8, remote_operation(i, START + LENGTH - 8, rkey), IBV_WC_REM_ACCESS_ERR);
    fail_remotely(2, remote_operation(0, START - 1, rkey), IBV_WC_REM_ACCESS_ERR);
    fail_remotely(8, WR(RDMA_WRITE, .remote_addr = UINT64_MAX - 3, .rkey = rkey),
                  IBV_WC_REM_ACCESS_ERR);
}

CASE(a_region_without_the_right)
{
    for (size_t i = 0; i < ARRAY_SIZE(remote_operations); i++) {
        verbsd_mr mr = register_range(far, 0, 8, ALL_ACCESS & ~remote_operations[i].right);

        fail_remotely(8, remote_operation(i, 0, mr.rkey), IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(a_qp_without_the_right)
{
    for (size_t i = 0; i < ARRAY_SIZE(remote_operations); i++) {
        settings.qp_access_flags = REMOTE_ACCESS & ~remote_operations[i].right;
        fail_remotely(8, remote_operation(i, 0, far->mr.rkey), IBV_WC_REM_INV_REQ_ERR);
    }
}

CASE(a_misaligned_atomic)
{
    for (size_t i = 2; i < ARRAY_SIZE(remote_operations); i++) {
        struct verbsd_send_wr request = remote_operation(i, 2 * i, far->mr.rkey);

        if (on_this_device(MISALIGNMENT_REACHES_TARGET))
            fail_remotely(8, request, IBV_WC_REM_INV_REQ_ERR);
        else
            fail_locally(sge_of(near, 0, 8), request, IBV_WC_REM_INV_REQ_ERR);
    }
}

CASE(an_atomic_with_no_room_for_its_result)
{
    fail_locally(sge_of(near, 0, 7), remote_operation(3, 0, far->mr.rkey), IBV_WC_LOC_LEN_ERR);
}

/* The receive is posted, and a send of 9 bytes fails at both ends. */
static void fail_receive(uint64_t wr_id, enum ibv_wc_status at_far, enum ibv_wc_status at_near)
{
    uint64_t behind = receive(far, 0, 0);

    COMPLETES(near, post(near, 0, 9, WR(SEND)), at_near);
    COMPLETES(far, wr_id, at_far);
    COMPLETES(far, behind, IBV_WC_WR_FLUSH_ERR);
    await_state(near, IBV_QPS_ERR);
    await_state(far, IBV_QPS_ERR);
}

CASE(a_receive_one_byte_short)
{
    connect_new(IBV_QPT_RC);
    fail_receive(receive(far, 0, 8), on_this_device(SHORT_RECEIVE), on_this_device(LONG_SEND));
    ignore_bytes(far, 0, 8);
}

CASE(a_receive_that_may_not_be_written)
{
    verbsd_mr bad[] = {{.lkey = far->mr.lkey ^ 1},
                       register_range(far, 0, 9, 0),
                       register_range(far, 0, 8, ALL_ACCESS)};

    for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
        connect_new(IBV_QPT_RC);
        far->mr = bad[i];
        fail_receive(receive(far, 0, 9), IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
    }
}

CASE(work_before_a_failure_succeeds_and_work_behind_it_is_flushed)
{
    for (int remote = 0; remote < 2; remote++) {
        size_t base = remote * PAGE;
        uint64_t ids[6];

        connect_new(IBV_QPT_RC);
        for (int i = 0; i < 6; i++) {
            size_t source = i == 2 && !remote ? MEMORY_SIZE : base + i;
            size_t target = i == 2 && remote ? MEMORY_SIZE : base + i;

            ids[i] = post(near, source, 1, WR(RDMA_WRITE, AT(far, target)));
        }
        SUCCEEDS(near, ids[0]);
        SUCCEEDS(near, ids[1]);
        COMPLETES(near, ids[2], remote ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR);
        for (int i = 3; i < 6; i++)
            COMPLETES(near, ids[i], IBV_WC_WR_FLUSH_ERR);
        COPIED(far, base, near, base, 2);
    }
}

CASE(err_flushes_each_queue_in_order)
{
    uint64_t ids[2][QUEUE_DEPTH];
    int flushed[2] = {0, 0};

    connect_new(IBV_QPT_RC);
    for (int i = 0; i < QUEUE_DEPTH; i++) {
        ids[0][i] = i % 2 ? post_as_is(near, WR(SEND)) : post(near, 0, 8, WR(SEND));
        ids[1][i] = receive(near, 0, 8);
    }
    OK(set_state(near, IBV_QPS_ERR));
    for (int i = 0; i < 2 * QUEUE_DEPTH; i++) {
        struct ibv_wc wc = next_completion(near);
        int queue = (wc.opcode & IBV_WC_RECV) != 0;

        assert_int_equal(wc.status, IBV_WC_WR_FLUSH_ERR);
        assert_in_range(flushed[queue], 0, QUEUE_DEPTH - 1);
        assert_int_equal(wc.wr_id, ids[queue][flushed[queue]++]);
    }
    COMPLETES(near, post_as_is(near, WR(RDMA_WRITE)), IBV_WC_WR_FLUSH_ERR);
    COMPLETES(near, receive(near, 0, 8), IBV_WC_WR_FLUSH_ERR);
}

/* Timers set a least time. It is halved here for the coarse ones of a kernel. */
static void expect_retries(enum ibv_wc_status status, uint64_t least_ms)
{
    uint64_t start = monotonic_ns();
    uint64_t first = post(near, 0, 8, WR(SEND)), behind = post(near, 0, 8, WR(SEND));

    COMPLETES(near, first, status);
    assert_true(monotonic_ns() - start >= least_ms * NS_PER_MS / 2);
    COMPLETES(near, behind, IBV_WC_WR_FLUSH_ERR);
    await_state(near, IBV_QPS_ERR);
}

CASE(rnr_retries_run_out_by_the_receivers_timer)
{
    settings.rnr_retry = 3;
    connect_new(IBV_QPT_RC);
    /* 22 stands for 20.48 ms. */
    OK(verbsd_modify_qp(far->connection, far->qp, &(struct ibv_qp_attr){.min_rnr_timer = 22},
                        IBV_QP_MIN_RNR_TIMER));
    expect_retries(IBV_WC_RNR_RETRY_EXC_ERR, 3 * 20);
    assert_int_equal(state_of(far), IBV_QPS_RTS);
}

CASE(seven_rnr_retries_never_run_out)
{
    uint64_t send, wr_id;

    settings.min_rnr_timer = 1;
    connect_new(IBV_QPT_RC);
    send = post(near, 0, 8, WR(SEND));
    usleep(100 * 1000);
    NO_COMPLETION(near);
    wr_id = receive(far, 0, 8);
    SUCCEEDS(near, send);
    RECEIVES(far, wr_id, 8);
    COPIED(far, 0, near, 0, 8);
}

/* Gives up after two retries of 33 ms. */
static void connect_impatiently(void)
{
    settings.timeout = 13;
    settings.retry_cnt = 2;
    connect_new(IBV_QPT_RC);
}

CASE(a_peer_whose_qp_is_failed_reset_or_destroyed)
{
    connect_impatiently();
    OK(set_state(far, IBV_QPS_ERR));
    expect_retries(IBV_WC_RETRY_EXC_ERR, 2 * 33);
    connect_impatiently();
    OK(set_state(far, IBV_QPS_RESET));
    expect_retries(IBV_WC_RETRY_EXC_ERR, 2 * 33);
    connect_impatiently();
    GIVES(1, destroy(far, far->qp.id));
    expect_retries(IBV_WC_RETRY_EXC_ERR, 2 * 33);
}

CASE(a_peer_that_vanishes_while_a_send_waits_for_it)
{
    uint64_t waiting;

    connect_impatiently();
    waiting = post(near, 0, 8, WR(SEND));
    NO_COMPLETION(near);
    close_peer(far);
    COMPLETES(near, waiting, IBV_WC_RETRY_EXC_ERR);
}

CASE(a_peer_that_is_late_is_reached_by_a_retry)
{
    uint64_t wr_id;

    settings.timeout = 16;
    create_qp(near, usual_qp(near, IBV_QPT_RC));
    create_qp(far, usual_qp(far, IBV_QPT_RC));
    bring_to(near, far, IBV_QPS_RTS);
    step_to(far, near, IBV_QPS_INIT);
    wr_id = post(near, 0, 8, WR(RDMA_WRITE, AT(far, 0)));
    NO_COMPLETION(near);
    step_to(far, near, IBV_QPS_RTR);
    SUCCEEDS(near, wr_id);
    COPIED(far, 0, near, 0, 8);
}

CASE(a_peer_that_expects_another_psn)
{
    settings.rq_psn = 5;
    settings.sq_psn = 1000;
    connect_impatiently();
    if (!on_this_device(COMPARES_PSNS)) {
        exchange(near, far, 0, 8);
        return;
    }
    receive(far, 0, 8);
    expect_retries(IBV_WC_RETRY_EXC_ERR, 0);
    NO_COMPLETION(far);
}
