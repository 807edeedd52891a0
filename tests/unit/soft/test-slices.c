/* Long transfers and deep queues: what may change between two steps, and who gets the next one. */
#include "tests/unit/soft/rig.h"

#include <stdlib.h>
#include <string.h>

#define SLICE (256 * KIB)

static void start_long_write(struct end **a, struct end **b)
{
    *a = new_end(ALICE, IBV_QPT_RC);
    *b = new_end(BOB, IBV_QPT_RC);
    connect_ends(*a, *b);
    fill((*a)->buffer, MIB, 0);
    post_simple(*a, *b, IBV_WR_RDMA_WRITE, MIB);
    assert_true(step());
    assert_int_not_equal((*b)->buffer[SLICE - 1], 0);
    assert_int_equal((*b)->buffer[SLICE], 0);
}

static void a_target_deregistered_midway_is_not_touched_again(void **state)
{
    struct end *a, *b;

    start_long_write(&a, &b);
    assert_ok(ops->dereg_mr(b->mr, &error));
    expect(a, IBV_WC_REM_ACCESS_ERR);
    assert_int_equal(b->buffer[SLICE], 0);
}

static void a_source_deregistered_midway_is_not_touched_again(void **state)
{
    struct end *a, *b;

    start_long_write(&a, &b);
    assert_ok(ops->dereg_mr(a->mr, &error));
    expect(a, IBV_WC_LOC_PROT_ERR);
    assert_int_equal(b->buffer[SLICE], 0);
    assert_int_equal(state_of(b), IBV_QPS_RTS);
}

static void a_responder_reset_midway_gets_the_whole_message(void **state)
{
    struct end *a, *b;

    start_long_write(&a, &b);
    assert_ok(move_to(b, IBV_QPS_RESET));
    memset(b->buffer, 0, MIB);
    bring_up(b, a, IBV_QPS_RTS);
    expect(a, IBV_WC_SUCCESS);
    assert_memory_equal(a->buffer, b->buffer, MIB);
}

static void slices_cross_uneven_lists(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(BOB, IBV_QPT_RC);
    uint32_t from = a->mr->lkey, to = b->mr->lkey;
    struct ibv_sge gather[] = {{a->iova, 3, from},
                               {0, 0, 0},
                               {a->iova + 3, SLICE, from},
                               {a->iova + SLICE + 3, MIB, from}};
    struct ibv_sge scatter[] = {{b->iova, SLICE - 1, to}, {b->iova + SLICE, MIB + 100, to}};
    struct request request = make_request(a, b, IBV_WR_SEND, 0);

    connect_ends(a, b);
    fill(a->buffer, BUFFER_SIZE, 0);
    assert_ok(ops->post_recv(b->qp, &(struct device_recv_wr){1, scatter, 2}, &error));
    request.wr.sg_list = gather;
    request.wr.num_sge = ARRAY_SIZE(gather);
    post(a, request);
    assert_int_equal(expect(b, IBV_WC_SUCCESS).wc.byte_len, MIB + SLICE + 3);
    assert_memory_equal(b->buffer, a->buffer, SLICE - 1);
    assert_int_equal(b->buffer[SLICE - 1], 0);
    assert_memory_equal(b->buffer + SLICE, a->buffer + SLICE - 1, MIB + 4);
    assert_int_equal(b->buffer[SLICE + MIB + 4], 0);
}

static void overlapping_writes_act_like_memmove(void **state)
{
    static const uint32_t lengths[] = {1, 3, 4, 8, 13, 64, MIB + 5}, offsets[] = {0, 7, 8, 9, 12};
    struct end *a = new_end(ALICE, IBV_QPT_RC);
    unsigned char *model = malloc(BUFFER_SIZE);

    bring_up(a, a, IBV_QPS_RTS);
    for (size_t i = 0; i < ARRAY_SIZE(lengths) * ARRAY_SIZE(offsets); i++) {
        uint32_t length = lengths[i / ARRAY_SIZE(offsets)], to = offsets[i % ARRAY_SIZE(offsets)];
        struct request request = make_request(a, a, IBV_WR_RDMA_WRITE, length);

        fill(a->buffer, length + 32, i);
        memcpy(model, a->buffer, length + 32);
        memmove(model + to, model + 8, length);
        request.sge.addr += 8;
        request.wr.remote.remote_addr += to;
        post(a, request);
        expect(a, IBV_WC_SUCCESS);
        assert_ok(memcmp(a->buffer, model, length + 32));
    }
    free(model);
}

static void long_messages_to_one_srq_keep_their_own_receives(void **state)
{
    struct end *server = open_end(BOB), *clients[2];

    add_srq(server);
    for (unsigned i = 0; i < 2; i++) {
        clients[i] = new_end(ALICE, IBV_QPT_RC);
        add_qp(server, IBV_QPT_RC);
        connect_ends(clients[i], server);
        fill(clients[i]->buffer, MIB, i);
        post_receive(server, i, i * MIB, MIB);
        post_simple(clients[i], server, IBV_WR_SEND, MIB);
    }
    for (unsigned i = 0; i < 2; i++) {
        assert_int_equal(expect(server, IBV_WC_SUCCESS).wc.wr_id, i);
        assert_memory_equal(server->buffer + i * MIB, clients[i]->buffer, MIB);
    }
}

static void a_half_filled_srq_receive_is_flushed(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = open_end(BOB);

    add_srq(b);
    add_qp(b, IBV_QPT_RC);
    connect_ends(a, b);
    post_receive(b, 1, 0, MIB);
    post_receive(b, 2, 0, MIB);
    post_simple(a, b, IBV_WR_SEND, MIB);
    step();
    assert_ok(move_to(b, IBV_QPS_ERR));
    assert_int_equal(expect(b, IBV_WC_WR_FLUSH_ERR).wc.wr_id, 1);
    expect_nothing(b);
    assert_int_equal(b->events[IBV_EVENT_QP_LAST_WQE_REACHED], 1);
}

static void an_xrc_srq_can_go_midway(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_XRC_SEND), *target = open_end(BOB), *b = open_end(BOB);

    join_domain(target, 1);
    add_qp(target, IBV_QPT_XRC_RECV);
    join_domain(b, 1);
    add_srq(b);
    connect_ends(a, target);
    post_receive(b, 1, 0, MIB);
    post_simple(a, b, IBV_WR_SEND, MIB);
    step();
    assert_ok(ops->destroy_srq(b->srq, &error));
    assert_int_equal(unpolled(b), 0);
    close_end(b);
    assert_says(expect(a, IBV_WC_REM_INV_REQ_ERR).reason, "has no SRQ");
}

static void many_qps_get_their_owner_no_larger_share(void **state)
{
    struct end *greedy = open_end(ALICE), *modest = new_end(BOB, IBV_QPT_RC);

    for (unsigned i = 0; i < 50; i++) {
        add_qp(greedy, IBV_QPT_RC);
        bring_up(greedy, greedy, IBV_QPS_RTS);
        post_simple(greedy, greedy, IBV_WR_RDMA_WRITE, MIB);
    }
    bring_up(modest, modest, IBV_QPS_RTS);
    post_simple(modest, modest, IBV_WR_RDMA_WRITE, 4 * SLICE);
    for (unsigned turn = 0; turn < 8; turn++) {
        assert_int_equal(unpolled(modest), 0);
        assert_true(step());
    }
    assert_int_equal(unpolled(modest), 1);
}

static void deep_queues_flush_in_order_and_in_pieces(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC);
    struct request request = make_request(a, a, IBV_WR_SEND, 8);

    bring_up(a, a, IBV_QPS_RTS);
    request.wr.flags = 0;
    for (; request.wr.wr_id < QUEUE_DEPTH; request.wr.wr_id++)
        post(a, request);
    assert_ok(move_to(a, IBV_QPS_ERR));
    a->receives_in_ring = 3;
    /* Even when time is plentiful. */
    now_ns = UINT64_MAX / 2;
    assert_true(step());
    for (unsigned i = 0; i < QUEUE_DEPTH; i++)
        assert_int_equal(expect(a, IBV_WC_WR_FLUSH_ERR).wc.wr_id, i);
    for (unsigned i = 3; i > 0; i--)
        assert_int_equal(expect(a, IBV_WC_WR_FLUSH_ERR).wc.wr_id, i);
    post_receive(a, 9, 0, 8);
    assert_int_equal(expect(a, IBV_WC_WR_FLUSH_ERR).wc.wr_id, 9);
    assert_false(step());
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_target_deregistered_midway_is_not_touched_again),
        RIG_TEST(a_source_deregistered_midway_is_not_touched_again),
        RIG_TEST(a_responder_reset_midway_gets_the_whole_message),
        RIG_TEST(slices_cross_uneven_lists),
        RIG_TEST(overlapping_writes_act_like_memmove),
        RIG_TEST(long_messages_to_one_srq_keep_their_own_receives),
        RIG_TEST(a_half_filled_srq_receive_is_flushed),
        RIG_TEST(an_xrc_srq_can_go_midway),
        RIG_TEST(many_qps_get_their_owner_no_larger_share),
        RIG_TEST(deep_queues_flush_in_order_and_in_pieces),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
