/* What a provider is handed when work is posted, and what comes back. */
#include "tests/unit/ibverbs/rig.h"

static void queue(uint64_t wr_id, enum ibv_wr_opcode opcode, struct ibv_sge sge)
{
    struct device_send_wr wr = {.wr_id = wr_id, .opcode = opcode, .sg_list = &sge, .num_sge = 1};

    assert_ok(rig.ops->post_send(rig.qp, &wr, &rig.error));
}

static struct ibv_sge good_sge(void)
{
    return (struct ibv_sge){REGION_IOVA + REGION_LENGTH - 8, 8, rig.mr->lkey};
}

static void receive(uint64_t wr_id, struct ibv_sge sge)
{
    assert_ok(rig.ops->post_recv(rig.qp, &(struct device_recv_wr){wr_id, &sge, 1}, &rig.error));
}

static void batch_is_one_call(void **state)
{
    for (uint64_t id = 0; id < 3; id++)
        queue(id, IBV_WR_SEND, good_sge());
    assert_calls("");
    rig.ops->ring_send(rig.qp);
    rig.ops->ring_send(rig.qp);
    assert_calls("post_send ");

    for (uint64_t id = 3; id < 100; id++)
        queue(id, IBV_WR_SEND, good_sge());
    rig.ops->ring_send(rig.qp);
    assert_int_equal(verbs.work_count, 100);
    for (uint64_t id = 0; id < 100; id++)
        assert_int_equal(verbs.work[id].send.wr_id, id);
}

static void inline_data_is_copied_when_posted(void **state)
{
    char text[64] = "a";
    struct device_send_wr wr = {
        .opcode = IBV_WR_SEND,
        .flags = IBV_SEND_INLINE,
        .inline_data = text,
        .inline_length = sizeof(text),
    };

    for (; text[0] < 'd'; text[0]++)
        assert_ok(rig.ops->post_send(rig.qp, &wr, &rig.error));
    rig.ops->ring_send(rig.qp);
    for (int i = 0; i < 3; i++)
        assert_int_equal(verbs.work[i].inline_data[0], 'a' + i);
}

static void xrc_request_carries_its_target(void **state)
{
    struct ibv_sge sges[] = {{0xbad, 0, 0xbad}, good_sge()};

    rig_qp(IBV_QPT_XRC_SEND);
    assert_null(verbs.qp_attr.recv_cq);
    rig_post(&(struct device_send_wr){
        .opcode = IBV_WR_ATOMIC_CMP_AND_SWP,
        .sg_list = sges,
        .num_sge = 2,
        .remote_srqn = 77,
        .remote = {.remote_addr = 0x1000, .rkey = 5, .compare_add = 6, .swap = 7},
    });
    assert_int_equal(verbs.work[0].send.qp_type.xrc.remote_srqn, 77);
    assert_int_equal(verbs.work[0].send.wr.atomic.rkey, 5);
    assert_int_equal(verbs.work[0].send.wr.atomic.swap, 7);
    assert_int_equal(verbs.work[0].send.num_sge, 1); /* the empty one is dropped */
    assert_memory_equal(verbs.work[0].sges, &sges[1], sizeof(sges[1]));
}

static uint32_t foreign_key(void)
{
    struct device_pd *pd;

    assert_ok(rig.ops->alloc_pd(rig.context, &pd, &rig.error));
    return rig_region(pd, REGION_LENGTH, IBV_ACCESS_LOCAL_WRITE)->lkey;
}

static uint32_t dead_key(void)
{
    struct device_mr *mr = rig_region(rig.pd, REGION_LENGTH, 0);
    uint32_t key = mr->lkey;

    assert_ok(rig.ops->dereg_mr(mr, &rig.error));
    return key;
}

static void bad_send_becomes_a_substitute(void **state)
{
    const enum ibv_wc_status protection = IBV_WC_LOC_PROT_ERR, length = IBV_WC_LOC_LEN_ERR;
    uint32_t key = rig.mr->lkey, read_only = rig_region(rig.pd, UINT64_C(1) << 33, 0)->lkey;
    const struct {
        enum ibv_wr_opcode opcode;
        enum ibv_wc_status status;
        struct ibv_sge sge;
        const char *reason;
    } cases[] = {
        {IBV_WR_SEND, protection, {REGION_IOVA, 8, key + 1}, "names no region"},
        {IBV_WR_SEND, protection, {REGION_IOVA, 8, foreign_key()}, "of the queue's PD"},
        {IBV_WR_SEND, protection, {REGION_IOVA, 8, dead_key()}, "names no region"},
        {IBV_WR_SEND, protection, {REGION_IOVA - 1, 8, key}, "do not lie within"},
        {IBV_WR_SEND, protection, {REGION_IOVA + 1, REGION_LENGTH, key}, "do not lie within"},
        {IBV_WR_SEND, protection, {REGION_IOVA + 8, UINT32_MAX, key}, "do not lie within"},
        {IBV_WR_SEND, protection, {UINT64_MAX - 3, 8, key}, "do not lie within"},
        {IBV_WR_RDMA_READ, protection, {REGION_IOVA, 8, read_only}, "IBV_ACCESS_LOCAL_WRITE"},
        {IBV_WR_RDMA_WRITE, length, {REGION_IOVA, 1U << 31, read_only}, "above the limit"},
        {IBV_WR_ATOMIC_FETCH_AND_ADD, length, {REGION_IOVA, 4, key}, "needs 8 bytes"},
        {IBV_WR_TSO, IBV_WC_LOC_QP_OP_ERR, {REGION_IOVA, 8, key}, "not offered"},
    };

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        queue(i, cases[i].opcode, cases[i].sge);
        rig.ops->ring_send(rig.qp);
        assert_substitute(&verbs.work[i]);
        assert_int_equal(verbs.work[i].send.opcode, IBV_WR_SEND);
        rig_complete(i, IBV_WC_GENERAL_ERR);
        rig_expect(i, cases[i].status, cases[i].reason);
    }
}

static void flushed_substitute_stays_flushed(void **state)
{
    assert_ok(rig.ops->post_failure(rig.qp, 1, IBV_WC_LOC_LEN_ERR, "first"));
    assert_ok(rig.ops->post_failure(rig.qp, 2, IBV_WC_LOC_LEN_ERR, "second"));
    rig.ops->ring_send(rig.qp);
    verbs.qp_state = IBV_QPS_ERR;
    rig_complete(1, IBV_WC_LOC_PROT_ERR);
    rig_complete(2, IBV_WC_WR_FLUSH_ERR);
    rig_expect(1, IBV_WC_LOC_LEN_ERR, "first");
    rig_expect(2, IBV_WC_WR_FLUSH_ERR, NULL);
    assert_int_equal(rig.qp_failures, 1);
}

static void reset_forgets_substitutes(void **state)
{
    assert_ok(rig.ops->post_failure(rig.qp, 1, IBV_WC_LOC_LEN_ERR, "stale"));
    rig.ops->ring_send(rig.qp);
    rig_move(IBV_QPS_RESET);
    rig_complete(1, IBV_WC_RETRY_EXC_ERR);
    rig_expect(1, IBV_WC_RETRY_EXC_ERR, NULL);
    assert_int_equal(rig.qp_failures, 0);
}

static void datagram_substitute_has_an_address(void **state)
{
    rig_qp(IBV_QPT_UD);
    assert_ok(rig.ops->post_failure(rig.qp, 1, IBV_WC_LOC_QP_OP_ERR, "no such AH"));
    rig.ops->ring_send(rig.qp);
    assert_substitute(&verbs.work[0]);
    assert_non_null(verbs.work[0].send.wr.ud.ah);
}

static void datagram_fails_even_if_no_address_can_be_had(void **state)
{
    rig_qp(IBV_QPT_UD);
    rig_fail_next("create_ah", -1, ENOMEM);
    assert_ok(rig.ops->post_failure(rig.qp, 1, IBV_WC_LOC_QP_OP_ERR, "no such AH"));
    rig.ops->ring_send(rig.qp);
    assert_int_equal(verbs.work_count, 0);
    assert_int_equal(verbs.qp_state, IBV_QPS_ERR);
    rig_expect(1, IBV_WC_LOC_QP_OP_ERR, "no such AH");
}

static void substitute_on_rxe_waits_for_earlier_sends(void **state)
{
    assert_ok(rig.ops->post_failure(rig.qp, 1, IBV_WC_LOC_LEN_ERR, "too long"));
    rig.ops->ring_send(rig.qp);
    assert_int_equal(verbs.work[0].send.opcode, IBV_WR_LOCAL_INV);
    rig_complete(1, IBV_WC_LOC_QP_OP_ERR);
    rig_expect(1, IBV_WC_LOC_LEN_ERR, "too long");
}

static void post_three_refusing_the_second(int times)
{
    verbs.refused_id = 1;
    verbs.refusals = times;
    for (uint64_t id = 0; id < 3; id++)
        queue(id, IBV_WR_SEND, good_sge());
    rig.ops->ring_send(rig.qp);
}

static void refused_request_fails_in_its_turn(void **state)
{
    post_three_refusing_the_second(1);
    assert_int_equal(verbs.work_count, 3);
    assert_substitute(&verbs.work[1]);
    assert_int_equal(verbs.work[2].send.wr_id, 2);
    rig_complete(1, IBV_WC_LOC_PROT_ERR);
    rig_expect(1, IBV_WC_LOC_QP_OP_ERR, "cannot take the request");
}

static void refused_substitute_stops_the_qp_and_loses_nothing(void **state)
{
    assert_ok(rig.ops->req_notify_cq(rig.cq, false));
    post_three_refusing_the_second(2);
    queue(3, IBV_WR_SEND, good_sge());
    rig.ops->ring_send(rig.qp);
    assert_int_equal(verbs.work_count, 1);
    assert_int_equal(verbs.qp_state, IBV_QPS_ERR);
    assert_int_equal(rig.cq_events, 1);

    rig_complete(0, IBV_WC_SUCCESS);
    rig_expect(0, IBV_WC_SUCCESS, NULL);
    rig_expect(1, IBV_WC_LOC_QP_OP_ERR, "cannot take the request");
    rig_expect(2, IBV_WC_WR_FLUSH_ERR, NULL);
    rig_expect(3, IBV_WC_WR_FLUSH_ERR, NULL);
    rig_expect_nothing();
}

static void bad_receive_becomes_a_substitute(void **state)
{
    struct ibv_sge read_only = {REGION_IOVA, 8, rig_region(rig.pd, 8, 0)->lkey};
    struct ibv_sge foreign = {REGION_IOVA, 8, foreign_key()};
    struct device_srq_attr attr = {.pd = rig.pd, .limits.max_wr = 4};
    struct device_srq *srq;

    assert_ok(rig.ops->create_srq(&attr, NULL, &srq, &rig.error));
    assert_int_equal(verbs.srq_attr.attr.max_sge, 1);
    receive(0, read_only);
    receive(1, read_only);
    assert_ok(rig.ops->post_srq_recv(srq, &(struct device_recv_wr){2, &foreign, 1}, &rig.error));
    for (int i = 0; i < 3; i++)
        assert_substitute(&verbs.work[i]);

    rig_complete(0, IBV_WC_SUCCESS); /* an empty message */
    rig_complete(1, IBV_WC_LOC_QP_OP_ERR);
    rig_complete(2, IBV_WC_LOC_QP_OP_ERR);
    rig_expect(0, IBV_WC_SUCCESS, NULL);
    rig_expect(1, IBV_WC_LOC_PROT_ERR, "IBV_ACCESS_LOCAL_WRITE");
    rig_expect(2, IBV_WC_LOC_PROT_ERR, "of the queue's PD");
}

static void huge_receive_is_trimmed(void **state)
{
    struct device_mr *mr = rig_region(rig.pd, UINT64_C(1) << 33, IBV_ACCESS_LOCAL_WRITE);

    receive(1, (struct ibv_sge){REGION_IOVA, UINT32_MAX, mr->lkey});
    assert_int_equal(verbs.work[0].sges[0].length, INT32_MAX);
}

static void rxe_is_prodded_to_flush(void **state)
{
    receive(1, good_sge());
    receive(2, good_sge());
    assert_calls("post_recv query_qp post_recv ");
    rig_complete(1, IBV_WC_SUCCESS)->opcode = IBV_WC_RECV;
    rig_complete(2, IBV_WC_SUCCESS)->opcode = IBV_WC_RECV;
    rig_expect(1, IBV_WC_SUCCESS, NULL);
    rig_expect(2, IBV_WC_SUCCESS, NULL);

    verbs.qp_state = IBV_QPS_ERR; /* with no completion and no event */
    receive(3, good_sge());
    assert_calls("post_recv query_qp modify_qp ");
    assert_int_equal(rig.qp_failures, 1);
    receive(4, good_sge());
    assert_calls("post_recv modify_qp ");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        MLX5_TEST(batch_is_one_call),
        MLX5_TEST(inline_data_is_copied_when_posted),
        MLX5_TEST(xrc_request_carries_its_target),
        MLX5_TEST(bad_send_becomes_a_substitute),
        MLX5_TEST(flushed_substitute_stays_flushed),
        MLX5_TEST(reset_forgets_substitutes),
        MLX5_TEST(datagram_substitute_has_an_address),
        MLX5_TEST(datagram_fails_even_if_no_address_can_be_had),
        RXE_TEST(substitute_on_rxe_waits_for_earlier_sends),
        MLX5_TEST(refused_request_fails_in_its_turn),
        MLX5_TEST(refused_substitute_stops_the_qp_and_loses_nothing),
        MLX5_TEST(bad_receive_becomes_a_substitute),
        MLX5_TEST(huge_receive_is_trimmed),
        RXE_TEST(rxe_is_prodded_to_flush),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
