/* Keys, windows, and who is told what about a refusal. */
#include "daemon/device/software/context.h"
#include "tests/unit/soft/rig.h"

#include <stdio.h>
#include <string.h>

static struct end *a, *b;

static void connect_to_bob(struct share *requester)
{
    b = new_end(BOB, IBV_QPT_RC);
    a = new_end(requester, IBV_QPT_RC);
    connect_ends(a, b);
}

static void reconnect(void)
{
    assert_ok(move_to(a, IBV_QPS_RESET));
    assert_ok(move_to(b, IBV_QPS_RESET));
    connect_ends(a, b);
}

static const char *try_write(uint32_t rkey, uint64_t addr, uint32_t length,
                             enum ibv_wc_status status)
{
    struct request request = make_request(a, b, IBV_WR_RDMA_WRITE, length);

    request.wr.remote.rkey = rkey;
    request.wr.remote.remote_addr = addr;
    post(a, request);
    return expect(a, status).reason;
}

static void expect_denied(uint32_t rkey, uint64_t addr, uint32_t length, const char *words)
{
    assert_says(try_write(rkey, addr, length, IBV_WC_REM_ACCESS_ERR), words);
    reconnect();
}

/* Posts a bind of `length` bytes, 64 bytes into Bob's buffer, and returns the new key. */
static uint32_t post_bind(struct device_mw *mw, uint8_t tag, uint64_t length, unsigned access)
{
    struct request request = {.wr = {.opcode = IBV_WR_BIND_MW,
                                     .flags = IBV_SEND_SIGNALED,
                                     .bind = {mw, b->mr, b->iova + 64, length, tag, access}}};

    post(b, request);
    return (mw->rkey & ~0xffU) | tag;
}

static struct device_mw *new_window(enum ibv_mw_type type)
{
    struct device_mw *mw;

    assert_ok(ops->alloc_mw(b->pd, type, &mw, &error));
    return mw;
}

static void only_the_memorys_owner_reads_its_bounds(void **state)
{
    static const char detail[] = "covers 0x7f000000..0x7f200000; the write ends 3 bytes past it";

    connect_to_bob(ALICE);

    const char *reason = try_write(b->mr->rkey, 0x7f1ffffb, 8, IBV_WC_REM_ACCESS_ERR);

    assert_says(reason, "8 bytes at 0x7f1ffffb");
    assert_null(strstr(reason, "0x7f000000"));
    assert_null(strstr(reason, "0x7f200000"));
    assert_null(strstr(reason, "3 bytes"));
    assert_string_equal(a->failure_reason, reason);
    assert_says(b->event_reason, detail);
    assert_says(b->failure_reason, detail);
    assert_int_equal(b->events[IBV_EVENT_QP_ACCESS_ERR], 1);
}

static void a_bad_receive_shows_its_key_to_its_owner_alone(void **state)
{
    connect_to_bob(ALICE);
    post_receive(b, 1, BUFFER_SIZE - 4, 8);
    post_simple(a, b, IBV_WR_SEND, 8);
    assert_null(strstr(expect(a, IBV_WC_REM_OP_ERR).reason, "0x"));
    assert_says(expect(b, IBV_WC_LOC_PROT_ERR).reason, "SGE 0 ends 4 bytes past it");
}

static void another_owners_key_looks_like_no_key(void **state)
{
    char while_registered[ERROR_TEXT_SIZE];

    connect_to_bob(ALICE);

    struct request request = make_request(b, b, IBV_WR_SEND, 8);

    post(a, request);
    snprintf(while_registered, sizeof(while_registered), "%s",
             expect(a, IBV_WC_LOC_PROT_ERR).reason);
    assert_ok(ops->dereg_mr(b->mr, &error));
    reconnect();
    post(a, request);
    assert_string_equal(expect(a, IBV_WC_LOC_PROT_ERR).reason, while_registered);
}

static void other_holders_of_a_target_do_not_read_an_srqs_bounds(void **state)
{
    struct end *target = open_end(ALICE);

    a = new_end(ALICE, IBV_QPT_XRC_SEND);
    b = open_end(BOB);
    join_domain(target, 1);
    join_domain(b, 1);
    add_qp(target, IBV_QPT_XRC_RECV);
    add_srq(b);
    assert_ok(ops->open_qp(b->xrcd, target->qp->qp_num, b, &b->qp, &error));
    connect_ends(a, target);
    try_write(b->mr->rkey, b->iova - 1, 8, IBV_WC_REM_ACCESS_ERR);
    assert_says(b->event_reason, "starts 1 byte before it");
    assert_says(target->event_reason, "not inside");
    assert_null(strstr(target->event_reason, "0x"));
    assert_null(strstr(target->failure_reason, "0x"));
}

static void a_type_1_window_guards_each_byte(void **state)
{
    connect_to_bob(BOB);

    struct device_mw *mw = new_window(IBV_MW_TYPE_1);
    uint32_t key = post_bind(mw, 0x40, 16, IBV_ACCESS_REMOTE_WRITE);

    fill(a->buffer, 32, 0);
    expect(b, IBV_WC_SUCCESS);
    expect_denied(key, b->iova + 63, 2, "starts 1 byte before it");
    expect_denied(key, b->iova + 64, 17, "ends 1 byte past it");
    expect_denied(key, UINT64_MAX - 3, 8, "past it");
    assert_int_equal(b->buffer[64], 0);
    try_write(key, b->iova + 64, 16, IBV_WC_SUCCESS);
    assert_memory_equal(b->buffer + 64, a->buffer, 16);
    assert_refused(ops->dereg_mr(b->mr, &error), EBUSY, "1 window bound");

    uint32_t next_key = post_bind(mw, 0x41, 16, IBV_ACCESS_REMOTE_READ);

    expect(b, IBV_WC_SUCCESS);
    expect_denied(key, b->iova + 64, 1, "out of date");
    expect_denied(next_key, b->iova + 64, 1, "lacks IBV_ACCESS_REMOTE_WRITE");
    post_bind(mw, 0x42, 0, 0);
    expect(b, IBV_WC_SUCCESS);
    assert_ok(ops->dereg_mr(b->mr, &error));
}

static void a_type_2_window_serves_one_qp_until_invalidated(void **state)
{
    connect_to_bob(BOB);

    struct device_mw *mw = new_window(IBV_MW_TYPE_2);
    uint32_t key = post_bind(mw, 1, 16, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_ZERO_BASED);
    struct request invalidation = make_request(a, b, IBV_WR_SEND_WITH_INV, 0);

    expect(b, IBV_WC_SUCCESS);
    a->buffer[0] = 5;
    try_write(key, 2, 1, IBV_WC_SUCCESS);
    assert_int_equal(b->buffer[66], 5);

    invalidation.wr.immediate = key;
    post_receive(b, 1, 0, 0);
    post(a, invalidation);
    expect(a, IBV_WC_SUCCESS);
    assert_int_equal(expect(b, IBV_WC_SUCCESS).wc.invalidated_rkey, key);
    expect_denied(key, 2, 1, "was invalidated");

    key = post_bind(mw, 2, 16, IBV_ACCESS_REMOTE_WRITE);
    post_bind(mw, 3, 16, IBV_ACCESS_REMOTE_WRITE);
    expect(b, IBV_WC_SUCCESS);
    assert_says(expect(b, IBV_WC_MW_BIND_ERR).reason, "invalidate it first");
    add_qp(b, IBV_QPT_RC);
    reconnect();
    expect_denied(key, b->iova + 64, 1, "serves only QP");
}

static void a_queued_bind_outlives_its_window_and_its_region(void **state)
{
    connect_to_bob(BOB);

    struct device_mw *mw = new_window(IBV_MW_TYPE_2);

    post_bind(mw, 1, 16, 0);
    assert_ok(ops->dealloc_mw(mw, &error));
    assert_says(expect(b, IBV_WC_MW_BIND_ERR).reason, "deallocated");
    reconnect();
    post_bind(new_window(IBV_MW_TYPE_2), 1, 16, 0);
    assert_ok(ops->dereg_mr(b->mr, &error));
    assert_says(expect(b, IBV_WC_MW_BIND_ERR).reason, "deregistered");
}

static void a_queued_bind_does_not_take_the_next_region_of_that_number(void **state)
{
    connect_to_bob(BOB);

    struct device_mr_attr region = {
        .address = b->buffer, .length = BUFFER_SIZE, .iova = b->iova, .access = ALL_RIGHTS};
    uint32_t old_key = b->mr->lkey;

    post_bind(new_window(IBV_MW_TYPE_2), 1, 16, 0);
    assert_ok(ops->dereg_mr(b->mr, &error));
    /* As it is after 16 million more registrations. */
    soft_device_of(b->context)->keys.latest = (old_key >> 8) - 1;
    assert_ok(ops->reg_mr(b->pd, &region, &b->mr, &error));
    assert_int_equal(b->mr->lkey >> 8, old_key >> 8);
    assert_says(expect(b, IBV_WC_MW_BIND_ERR).reason, "deregistered");
}

static void atomics_return_the_old_value_and_need_alignment(void **state)
{
    connect_to_bob(ALICE);

    struct request add = make_request(a, b, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
    struct request swap = make_request(a, b, IBV_WR_ATOMIC_CMP_AND_SWP, 8);

    add.wr.remote.compare_add = swap.wr.remote.compare_add = 5;
    swap.wr.remote.swap = 9;
    post(a, swap);
    post(a, add);
    post(a, swap);
    add.wr.remote.remote_addr += 4;
    post(a, add);
    expect(a, IBV_WC_SUCCESS);
    expect(a, IBV_WC_SUCCESS);
    expect(a, IBV_WC_SUCCESS);
    assert_says(expect(a, IBV_WC_REM_INV_REQ_ERR).reason, "multiple of 8");
    assert_memory_equal(a->buffer, &(uint64_t){5}, 8);
    assert_memory_equal(b->buffer, &(uint64_t){9}, 8);
    assert_int_equal(b->events[IBV_EVENT_QP_REQ_ERR], 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(only_the_memorys_owner_reads_its_bounds),
        RIG_TEST(a_bad_receive_shows_its_key_to_its_owner_alone),
        RIG_TEST(another_owners_key_looks_like_no_key),
        RIG_TEST(other_holders_of_a_target_do_not_read_an_srqs_bounds),
        RIG_TEST(a_type_1_window_guards_each_byte),
        RIG_TEST(a_type_2_window_serves_one_qp_until_invalidated),
        RIG_TEST(a_queued_bind_outlives_its_window_and_its_region),
        RIG_TEST(a_queued_bind_does_not_take_the_next_region_of_that_number),
        RIG_TEST(atomics_return_the_old_value_and_need_alignment),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
