/* Completion queues: extended ones, resizing, overrun and purging. */
#include "tests/conformance/suite.h"

static int create_extended_cq(struct peer *peer, uint64_t wc_flags)
{
    struct verbsd_cq_attr attr = {.wc_flags = wc_flags};

    return verbsd_create_cq(peer->connection, peer->context, 8, &attr, &peer->cq);
}

static struct verbsd_wc next_extended(struct peer *peer)
{
    struct verbsd_wc wc;
    int count = 0;

    for (int waited = 0; count == 0 && waited < PATIENCE_MS; waited++) {
        usleep(1000);
        count = verbsd_poll_cq_ex(peer->connection, peer->cq, 1, &wc, sizeof(wc));
    }
    GIVES(1, count);
    assert_int_equal(wc.wc.status, IBV_WC_SUCCESS);
    return wc;
}

/*
 * Leaves completions with wr_id [first, first + count) in near's CQ. One more write follows them
 * and completes at `far`, after which a request brings the daemon up to date.
 */
static void complete_writes(int first, int count)
{
    uint64_t wr_id = receive(far, 0, 0);

    for (int i = first; i < first + count; i++)
        OK(verbsd_post_send(near->connection, near->qp,
                            &WR(RDMA_WRITE, .wr_id = i, .send_flags = IBV_SEND_SIGNALED), NULL));
    post_as_is(near, WR(SEND));
    RECEIVES(far, wr_id, 0);
    let_device_work();
}

static void expect_writes(int first, int count)
{
    for (int i = first; i < first + count; i++)
        SUCCEEDS(near, i);
}

CASE(an_extended_cq_gives_the_chosen_fields)
{
    struct verbsd_wc got;
    uint64_t wr_id;

    OK(create_extended_cq(far, IBV_WC_STANDARD_FLAGS));
    connect_new(IBV_QPT_UD);
    wr_id = receive(far, 0, 100);
    SUCCEEDS(near, post(near, 0, 9,
                        WR(SEND_WITH_IMM, TO(far, create_ah(near, far->path)), .imm_data = 77)));
    got = next_extended(far);
    assert_int_equal(got.wc.wr_id, wr_id);
    assert_int_equal(got.wc.opcode, IBV_WC_RECV);
    assert_int_equal(got.wc.byte_len, GRH_SIZE + 9);
    assert_int_equal(got.wc.imm_data, 77);
    assert_int_equal(got.wc.qp_num, far->qp.qp_num);
    assert_int_equal(got.wc.src_qp, near->qp.qp_num);
    assert_int_equal(got.wc.slid, near->path.dlid);
    assert_int_equal(got.timestamp | got.wallclock_ns, 0);
    ignore_bytes(far, 0, GRH_SIZE);
    COPIED(far, GRH_SIZE, near, 0, 9);
    GIVES(-EOPNOTSUPP, create_extended_cq(far, IBV_WC_EX_WITH_TM_INFO));
}

static uint64_t wallclock_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * NS_PER_S + now.tv_nsec;
}

CASE(timestamps_tell_when)
{
    uint64_t previous = 0;

    GIVES(on_this_device(TIMESTAMPS),
          create_extended_cq(near, IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                                       IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK));
    if (on_this_device(TIMESTAMPS) < 0)
        return;
    connect_new(IBV_QPT_RC);
    for (int i = 0; i < 3; i++) {
        uint64_t before = wallclock_ns();
        struct verbsd_wc got;

        post(near, 0, 0, WR(RDMA_WRITE));
        got = next_extended(near);
        assert_true(got.timestamp > previous);
        assert_in_range(got.wallclock_ns, before, wallclock_ns());
        previous = got.timestamp;
    }
}

CASE(a_poll_takes_no_more_than_it_asks_for)
{
    struct ibv_wc completions[8];

    connect_new(IBV_QPT_RC);
    complete_writes(0, 5);
    GIVES(0, verbsd_poll_cq(near->connection, near->cq, 0, completions));
    GIVES(3, verbsd_poll_cq(near->connection, near->cq, 3, completions));
    GIVES(2, verbsd_poll_cq(near->connection, near->cq, 5, completions + 3));
    for (int i = 0; i < 5; i++)
        assert_int_equal(completions[i].wr_id, i);
}

CASE(sends_and_receives_go_to_their_own_cqs)
{
    struct verbsd_qp_attr attr = usual_qp(near, IBV_QPT_RC);
    uint64_t wr_id;

    attr.recv_cq = create_cq(near, 1);
    create_qp(near, attr);
    bring_to(near, near, IBV_QPS_RTS);
    wr_id = receive(near, 0, 0);
    SUCCEEDS(near, post(near, 0, 0, WR(SEND)));
    NO_COMPLETION(near);
    near->cq = attr.recv_cq;
    RECEIVES(near, wr_id, 0);
}

CASE(resizing_keeps_what_is_there)
{
    near->cq = create_cq(near, 4);
    connect_new(IBV_QPT_RC);
    complete_writes(0, 3);
    expect_writes(0, 2);
    complete_writes(3, 3);
    OK(verbsd_resize_cq(near->connection, near->cq, 100));
    complete_writes(6, 6);
    expect_writes(2, 5);

    GIVES(-EINVAL, verbsd_resize_cq(near->connection, near->cq, 4));
    GIVES(-EINVAL, verbsd_resize_cq(near->connection, near->cq, 0));
    OK(verbsd_resize_cq(near->connection, near->cq, 5));
    expect_writes(7, 5);
    complete_writes(12, 5);
    expect_writes(12, 5);
    expect_no_event(near);
}

CASE(resizing_loses_nothing_under_traffic)
{
    connect_new(IBV_QPT_RC);
    for (int round = 0; round < 20; round++) {
        uint64_t ids[QUEUE_DEPTH];

        for (int i = 0; i < QUEUE_DEPTH; i++)
            ids[i] = post(near, 0, PAGE, WR(RDMA_WRITE, AT(far, 0)));
        OK(verbsd_resize_cq(near->connection, near->cq, round % 2 ? QUEUE_DEPTH : 1000));
        for (int i = 0; i < QUEUE_DEPTH; i++)
            SUCCEEDS(near, ids[i]);
    }
    COPIED(far, 0, near, 0, PAGE);
}

CASE(one_completion_too_many_overruns)
{
    near->cq = create_cq(near, 5);
    connect_new(IBV_QPT_RC);
    complete_writes(0, 5);
    expect_no_event(near);
    post(near, 0, 0, WR(RDMA_WRITE));
    expect_event(near, IBV_EVENT_CQ_ERR, near->cq.id);
    expect_writes(0, 5);
    GIVES(-EOVERFLOW, verbsd_poll_cq(near->connection, near->cq, 1, &(struct ibv_wc){0}));
    expect_no_event(far);

    GIVES(2, destroy(near, near->cq.id));
    near->cq = create_cq(near, 1);
    connect_new(IBV_QPT_RC);
    exchange(near, far, 0, 8);
}

/* Leaves completions of two QPs interleaved in one CQ, and makes the second QP near's. */
static verbsd_qp interleave(void)
{
    verbsd_qp senders[2], receivers[2];

    for (int i = 0; i < 2; i++) {
        connect_new(IBV_QPT_RC);
        senders[i] = near->qp;
        receivers[i] = far->qp;
    }
    for (int i = 0; i < 4; i++) {
        near->qp = senders[i % 2];
        far->qp = receivers[i % 2];
        complete_writes(2 * i, 2);
    }
    return senders[0];
}

static void expect_only(verbsd_qp kept)
{
    near->qp = kept;
    expect_writes(0, 2);
    expect_writes(4, 2);
    NO_COMPLETION(near);
}

CASE(destroying_a_qp_purges_its_completions)
{
    verbsd_qp kept = interleave();

    receive(near, 0, 8);
    GIVES(1, destroy(near, near->qp.id));
    expect_only(kept);
}

CASE(resetting_a_qp_purges_its_completions)
{
    verbsd_qp kept = interleave();

    receive(near, 0, 8);
    OK(set_state(near, IBV_QPS_RESET));
    expect_only(kept);
}
