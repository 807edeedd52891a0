/* Waiting for a peer or a receive: when it ends, and that it costs nothing meanwhile. */
#include "tests/unit/soft/rig.h"

static void expect_failure_after(struct end *end, uint64_t wait_ns, enum ibv_wc_status status,
                                 const char *words)
{
    expect_nothing(end);
    assert_int_equal(deadline_ns, now_ns + wait_ns);
    now_ns = deadline_ns - 1;
    assert_false(step());
    now_ns++;
    assert_says(expect(end, status).reason, words);
    assert_int_equal(state_of(end), IBV_QPS_ERR);
    assert_int_equal(deadline_ns, UINT64_MAX);
}

#define DEFAULT_PATIENCE_NS (8 * (UINT64_C(4096) << 14))

static void rnr_timer_codes_have_their_specified_lengths(void **state)
{
    static const unsigned code_to_us[][2] = {{0, 655360}, {1, 10},   {2, 20},   {3, 30},
                                             {5, 60},     {12, 640}, {13, 960}, {31, 491520}};

    for (size_t i = 0; i < ARRAY_SIZE(code_to_us); i++) {
        struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(BOB, IBV_QPT_RC);

        a->attr.rnr_retry = 3;
        b->attr.min_rnr_timer = code_to_us[i][0];
        connect_ends(a, b);
        post_simple(a, b, IBV_WR_SEND, 8);
        expect_failure_after(a, 3 * NS_PER_US * code_to_us[i][1], IBV_WC_RNR_RETRY_EXC_ERR,
                             "had no receive posted");
        assert_int_equal(state_of(b), IBV_QPS_RTS);
    }
}

static void no_rnr_retry_fails_at_once_but_looks_in_the_ring(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(BOB, IBV_QPT_RC);

    a->attr.rnr_retry = 0;
    connect_ends(a, b);
    b->receives_in_ring = 1;
    post_simple(a, b, IBV_WR_SEND, 8);
    post_simple(a, b, IBV_WR_SEND, 8);
    expect(a, IBV_WC_SUCCESS);
    expect(a, IBV_WC_RNR_RETRY_EXC_ERR);
}

static void endless_rnr_wait_has_no_timer(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(BOB, IBV_QPT_RC);

    connect_ends(a, b);
    post_simple(a, b, IBV_WR_SEND, 8);
    expect_nothing(a);
    assert_false(step());
    assert_int_equal(deadline_ns, UINT64_MAX);
    post_receive(b, 7, 0, 8);
    expect(a, IBV_WC_SUCCESS);
    assert_int_equal(expect(b, IBV_WC_SUCCESS).wc.wr_id, 7);
}

static void a_peer_that_vanishes_ends_an_endless_wait(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(BOB, IBV_QPT_RC);

    connect_ends(a, b);
    post_simple(a, b, IBV_WR_SEND, 8);
    settle();
    close_end(b);
    expect_failure_after(a, DEFAULT_PATIENCE_NS, IBV_WC_RETRY_EXC_ERR, "was destroyed");
}

static void a_late_peer_is_reached_and_the_timer_stops(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(BOB, IBV_QPT_RC);

    bring_up(a, b, IBV_QPS_RTS);
    post_simple(a, b, IBV_WR_RDMA_WRITE, 8);
    post_simple(a, b, IBV_WR_RDMA_WRITE, 8);
    expect_nothing(a);
    bring_up(b, a, IBV_QPS_RTR);
    expect(a, IBV_WC_SUCCESS);
    assert_int_equal(deadline_ns, UINT64_MAX);
    assert_int_equal(b->events[IBV_EVENT_COMM_EST], 1);
}

static void more_posts_do_not_put_off_the_deadline(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(ALICE, IBV_QPT_RC);

    bring_up(a, b, IBV_QPS_RTS);
    bring_up(b, a, IBV_QPS_INIT);
    post_simple(a, b, IBV_WR_RDMA_WRITE, 8);
    settle();
    now_ns += 1000;
    post_simple(a, b, IBV_WR_RDMA_WRITE, 8);
    expect_failure_after(a, DEFAULT_PATIENCE_NS - 1000, IBV_WC_RETRY_EXC_ERR, "it is in INIT");
    expect(a, IBV_WC_WR_FLUSH_ERR);
}

static void a_wrong_lid_is_named(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(BOB, IBV_QPT_RC);

    a->attr.ah_attr.dlid = 9;
    connect_ends(a, b);
    post_simple(a, b, IBV_WR_RDMA_WRITE, 8);
    expect_failure_after(a, DEFAULT_PATIENCE_NS, IBV_WC_RETRY_EXC_ERR, "no port has LID 9");
}

static void a_stranger_neither_reaches_nor_breaks_a_qp(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(ALICE, IBV_QPT_RC);
    struct end *stranger = new_end(BOB, IBV_QPT_RC);

    connect_ends(a, b);
    bring_up(stranger, b, IBV_QPS_RTS);
    stranger->buffer[0] = 1;
    post_simple(stranger, b, IBV_WR_RDMA_WRITE, 1);
    expect_failure_after(stranger, DEFAULT_PATIENCE_NS, IBV_WC_RETRY_EXC_ERR,
                         "it is not connected to this QP");
    assert_int_equal(b->buffer[0], 0);
    assert_int_equal(state_of(b), IBV_QPS_RTS);
}

static void timers_expire_in_order_when_some_are_cancelled(void **state)
{
    struct end *absent = new_end(BOB, IBV_QPT_RC), *by_timeout[31];

    for (unsigned i = 0; i < 31; i++) {
        struct end *end = by_timeout[i * 12 % 31] = new_end(ALICE, IBV_QPT_RC);

        end->attr.timeout = i * 12 % 31;
        end->attr.retry_cnt = 0;
        bring_up(end, absent, IBV_QPS_RTS);
        post_simple(end, absent, IBV_WR_SEND, 0);
    }
    settle();
    for (unsigned timeout = 3; timeout < 31; timeout += 3)
        close_end(by_timeout[timeout]);
    for (unsigned timeout = 1; timeout < 31; timeout++) {
        if (timeout % 3 == 0)
            continue;
        assert_int_equal(deadline_ns, 1 + (UINT64_C(4096) << timeout));
        now_ns = deadline_ns;
        expect(by_timeout[timeout], IBV_WC_RETRY_EXC_ERR);
    }
    /* A timeout of 0 waits for ever. */
    expect_nothing(by_timeout[0]);
    assert_int_equal(deadline_ns, UINT64_MAX);
}

static void one_post_to_an_srq_serves_all_who_wait(void **state)
{
    struct end *server = open_end(BOB), *clients[20];

    add_srq(server);
    for (size_t i = 0; i < ARRAY_SIZE(clients); i++) {
        clients[i] = new_end(ALICE, IBV_QPT_RC);
        add_qp(server, IBV_QPT_RC);
        connect_ends(clients[i], server);
        post_simple(clients[i], server, IBV_WR_SEND, 8);
    }
    expect_nothing(server);
    server->receives_in_ring = ARRAY_SIZE(clients) - 2;
    post_receive(server, 0, 0, 8);
    for (size_t i = 0; i < ARRAY_SIZE(clients) - 1; i++)
        expect(server, IBV_WC_SUCCESS);
    expect_nothing(server);
    assert_false(step());
    post_receive(server, 0, 0, 8);
    for (size_t i = 0; i < ARRAY_SIZE(clients); i++)
        expect(clients[i], IBV_WC_SUCCESS);
}

static void one_receive_wakes_only_a_few_of_another_owners_qps(void **state)
{
    struct end *server = open_end(BOB), *client = open_end(ALICE);

    add_srq(server);
    for (unsigned i = 0; i < 200; i++) {
        add_qp(client, IBV_QPT_RC);
        add_qp(server, IBV_QPT_RC);
        connect_ends(client, server);
        post_simple(client, server, IBV_WR_SEND, 8);
    }
    settle();
    server->refills = 0;
    post_receive(server, 0, 0, 8);
    expect(server, IBV_WC_SUCCESS);
    assert_in_range(server->refills, 1, 16);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(rnr_timer_codes_have_their_specified_lengths),
        RIG_TEST(no_rnr_retry_fails_at_once_but_looks_in_the_ring),
        RIG_TEST(endless_rnr_wait_has_no_timer),
        RIG_TEST(a_peer_that_vanishes_ends_an_endless_wait),
        RIG_TEST(a_late_peer_is_reached_and_the_timer_stops),
        RIG_TEST(more_posts_do_not_put_off_the_deadline),
        RIG_TEST(a_wrong_lid_is_named),
        RIG_TEST(a_stranger_neither_reaches_nor_breaks_a_qp),
        RIG_TEST(timers_expire_in_order_when_some_are_cancelled),
        RIG_TEST(one_post_to_an_srq_serves_all_who_wait),
        RIG_TEST(one_receive_wakes_only_a_few_of_another_owners_qps),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
