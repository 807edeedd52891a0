/* Binding and invalidating memory windows, and keeping track of their keys. */
#include "tests/unit/ibverbs/rig.h"

static struct device_mw *window(enum ibv_mw_type type)
{
    struct device_mw *mw;

    assert_ok(rig.ops->alloc_mw(rig.pd, type, &mw, &rig.error));
    verbs.calls[0] = '\0';
    return mw;
}

/* Unsignaled. The low byte of the new key is also its wr_id. */
static struct device_send_wr binding(struct device_mw *mw, uint8_t key)
{
    return (struct device_send_wr){
        .wr_id = key,
        .opcode = IBV_WR_BIND_MW,
        .bind = {mw, rig.mr, REGION_IOVA, REGION_LENGTH, 0xabcdef00 | key, IBV_ACCESS_REMOTE_WRITE},
    };
}

static const struct recorded_work *post_bind(struct device_mw *mw, uint8_t key)
{
    struct device_send_wr wr = binding(mw, key);

    rig_post(&wr);
    return &verbs.work[verbs.work_count - 1];
}

static void bind_and_complete(struct device_mw *mw, uint8_t key)
{
    post_bind(mw, key);
    rig_complete(key, IBV_WC_SUCCESS);
    rig_expect_nothing();
}

static void invalidate(uint64_t wr_id, uint32_t rkey)
{
    rig_post(
        &(struct device_send_wr){.wr_id = wr_id, .opcode = IBV_WR_LOCAL_INV, .immediate = rkey});
}

static void expect_bind_error(uint64_t wr_id, const char *reason)
{
    rig_complete(wr_id, IBV_WC_LOC_PROT_ERR);
    rig_expect(wr_id, IBV_WC_MW_BIND_ERR, reason);
}

static void type_1_gets_the_key_in_the_request(void **state)
{
    struct device_mw *mw = window(IBV_MW_TYPE_1);

    assert_int_equal(post_bind(mw, 1)->send.bind_mw.rkey, mw->rkey | 1);
    assert_calls("bind_mw ");
    assert_int_equal(post_bind(mw, 9)->send.bind_mw.rkey, mw->rkey | 9);
    assert_int_equal(verbs.work[1].old_rkey, mw->rkey | 1);
    assert_int_equal(post_bind(mw, 10)->old_rkey, mw->rkey | 9);
}

static void failed_binds_give_the_key_back(void **state)
{
    struct device_mw *mw = window(IBV_MW_TYPE_1);

    bind_and_complete(mw, 1);
    post_bind(mw, 2);
    post_bind(mw, 3);
    rig_complete(2, IBV_WC_MW_BIND_ERR);
    rig_complete(3, IBV_WC_WR_FLUSH_ERR);
    rig_expect(2, IBV_WC_MW_BIND_ERR, NULL);
    rig_expect(3, IBV_WC_WR_FLUSH_ERR, NULL);
    assert_int_equal(post_bind(mw, 4)->old_rkey, mw->rkey | 1);
}

static void only_signaled_binds_are_seen_to_succeed(void **state)
{
    struct device_send_wr signaled = binding(window(IBV_MW_TYPE_2), 2);

    signaled.flags = IBV_SEND_SIGNALED;
    assert_true(post_bind(window(IBV_MW_TYPE_2), 1)->send.send_flags & IBV_SEND_SIGNALED);
    rig_post(&signaled);
    rig_complete(1, IBV_WC_SUCCESS);
    rig_complete(2, IBV_WC_SUCCESS);
    rig_expect(2, IBV_WC_SUCCESS, NULL);
}

static void hidden_completions_fit_in_the_cq(void **state)
{
    struct device_mw *mw = window(IBV_MW_TYPE_1);
    int signaled = 0;

    for (uint8_t key = 1; key <= 100; key++)
        signaled += (post_bind(mw, key)->send.send_flags & IBV_SEND_SIGNALED) != 0;
    assert_int_equal(16 + signaled, verbs.cq->cqe);
}

static void unbind_has_a_region_for_rxe_to_read(void **state)
{
    rig_post(&(struct device_send_wr){
        .opcode = IBV_WR_BIND_MW,
        .bind = {.mw = window(IBV_MW_TYPE_1), .rkey = 1},
    });
    assert_true(verbs.work[0].has_mr);
    assert_int_equal(verbs.work[0].send.bind_mw.bind_info.length, 0);
}

static void bad_bind_becomes_a_substitute(void **state)
{
    static const char *const reasons[] = {
        "do not lie within",      "do not lie within",  "IBV_ACCESS_MW_BIND",
        "IBV_ACCESS_LOCAL_WRITE", "not in the QP's PD", "by invalidation",
    };
    struct device_send_wr cases[ARRAY_SIZE(reasons)];
    struct device_mw *mw = window(IBV_MW_TYPE_2);
    struct device_pd *other;

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        cases[i] = binding(mw, (uint8_t)i);
    assert_ok(rig.ops->alloc_pd(rig.context, &other, &rig.error));
    cases[0].bind.addr++;
    cases[1].bind.length = UINT64_MAX;
    cases[2].bind.mr = rig_region(rig.pd, REGION_LENGTH, IBV_ACCESS_LOCAL_WRITE);
    cases[3].bind.mr = rig_region(rig.pd, REGION_LENGTH, IBV_ACCESS_MW_BIND);
    cases[4].bind.mr = rig_region(other, REGION_LENGTH, IBV_ACCESS_MW_BIND);
    cases[5].bind.length = 0;
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        rig_post(&cases[i]);
        assert_substitute(&verbs.work[i]);
        expect_bind_error(i, reasons[i]);
    }
}

static void only_own_type_2_windows_are_invalidated(void **state)
{
    struct device_mw *mw = window(IBV_MW_TYPE_2);

    bind_and_complete(mw, 1);
    invalidate(2, rig.mr->rkey);
    expect_bind_error(2, "names no window");
    invalidate(3, mw->rkey);
    expect_bind_error(3, "names no window");
    invalidate(4, window(IBV_MW_TYPE_1)->rkey);
    expect_bind_error(4, "type 1");
    invalidate(5, mw->rkey | 1);
    assert_int_equal(verbs.work[4].send.opcode, IBV_WR_LOCAL_INV);
    assert_int_equal(verbs.work[4].send.invalidate_rkey, mw->rkey | 1);
}

/* Doing so crashes Linux 6.1. */
static void rxe_never_invalidates_a_free_window(void **state)
{
    struct device_mw *mw = window(IBV_MW_TYPE_2);
    struct device_wc completion;
    struct ibv_wc *wc;

    invalidate(9, mw->rkey);
    expect_bind_error(9, "is not bound");

    bind_and_complete(mw, 1);
    wc = rig_complete(2, IBV_WC_SUCCESS);
    wc->opcode = IBV_WC_RECV;
    wc->wc_flags = IBV_WC_IP_CSUM_OK; /* the kernel's flag for an invalidation */
    wc->invalidated_rkey = mw->rkey | 1;
    assert_int_equal(rig.ops->poll_cq(rig.cq, 1, &completion), 1);
    assert_int_equal(completion.wc.wc_flags, IBV_WC_WITH_INV);
    invalidate(3, mw->rkey | 1);
    expect_bind_error(3, "is not bound");
}

static void rxe_loses_bound_windows_before_their_qp(void **state)
{
    struct device_mw *bound = window(IBV_MW_TYPE_2), *freed = window(IBV_MW_TYPE_2);
    struct device_mw *unsure = window(IBV_MW_TYPE_2);

    bind_and_complete(bound, 1);
    bind_and_complete(freed, 2);
    invalidate(3, freed->rkey | 2);
    rig_complete(3, IBV_WC_SUCCESS);
    rig_expect_nothing();
    post_bind(unsure, 4);
    verbs.calls[0] = '\0';
    assert_ok(rig.ops->destroy_qp(rig.qp, &rig.error));
    assert_calls("dealloc_mw dealloc_mw destroy_qp ");

    rig_qp(IBV_QPT_RC);
    assert_int_equal(post_bind(freed, 5)->send.opcode, IBV_WR_BIND_MW);
    post_bind(bound, 6);
    expect_bind_error(6, "allocate another");
    assert_ok(rig.ops->dealloc_mw(bound, &rig.error));
}

static void window_may_go_while_its_bind_is_under_way(void **state)
{
    struct device_mw *mw = window(IBV_MW_TYPE_2);

    post_bind(mw, 1);
    assert_ok(rig.ops->dealloc_mw(mw, &rig.error));
    rig_complete(1, IBV_WC_MW_BIND_ERR);
    rig_expect(1, IBV_WC_MW_BIND_ERR, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        MLX5_TEST(type_1_gets_the_key_in_the_request),
        MLX5_TEST(failed_binds_give_the_key_back),
        MLX5_TEST(only_signaled_binds_are_seen_to_succeed),
        MLX5_TEST(hidden_completions_fit_in_the_cq),
        RXE_TEST(unbind_has_a_region_for_rxe_to_read),
        MLX5_TEST(bad_bind_becomes_a_substitute),
        MLX5_TEST(only_own_type_2_windows_are_invalidated),
        RXE_TEST(rxe_never_invalidates_a_free_window),
        RXE_TEST(rxe_loses_bound_windows_before_their_qp),
        MLX5_TEST(window_may_go_while_its_bind_is_under_way),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
