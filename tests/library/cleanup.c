/* What a destroy frees on the client's side. */
#include "tests/library/fixture.h"

#include <sys/mman.h>

#define MEBIBYTE (1U << 20)

static void a_cascade_frees_rings_and_descriptors(void **state)
{
    struct client *client = *state;
    struct verbsd_destroyed destroyed;
    struct verbsd_cq_attr attr = {0};
    struct loop loop = {0};
    void *user_data;
    int before;

    expect_ok(loop_open(client, 1, &loop));
    before = count_descriptors();
    expect_ok(verbsd_create_channel(client->verbsd, client->context, &attr.channel));
    expect_ok(verbsd_create_cq(client->verbsd, client->context, 65536, &attr, &loop.cq));
    for (int index = 0; index < 8; index++)
        expect_ok(loop_open(client, 8192, &loop));
    assert_true(resident_ring_bytes() > 12 * MEBIBYTE);

    assert_int_equal(verbsd_destroy(client->verbsd, attr.channel.id, 0, &destroyed), 10);
    assert_int_equal(destroyed.count[VERBSD_KIND_QP], 8);
    assert_int_equal(destroyed.count[VERBSD_KIND_BUFFER], 0);
    assert_in_range(resident_ring_bytes(), 1, MEBIBYTE);
    assert_int_equal(count_descriptors(), before);
    expect_error(post_write(client, loop.qp, 1), ESTALE, "was destroyed");
    expect_error(verbsd_get_user_data(client->verbsd, loop.cq.id, &user_data), ESTALE, "CQ");
    expect_ok(verbsd_get_user_data(client->verbsd, client->pd.id, &user_data));
}

static void reused_ring_memory_is_clean(void **state)
{
    static const uint32_t depths[] = {4, 8192};
    struct client *client = *state;
    struct loop keeps_the_arena_in_use = {0};
    struct ibv_wc completion;

    expect_ok(loop_open(client, 1, &keeps_the_arena_in_use));
    for (int round = 0; round < 4; round++) {
        struct loop loop = {0};

        expect_ok(loop_open(client, depths[round % 2], &loop));
        assert_int_equal(verbsd_poll_cq(client->verbsd, loop.cq, 1, &completion), 0);
        expect_ok(post_write(client, loop.qp, round));
        expect_ok(verbsd_wait_cq(client->verbsd, loop.cq, DEADLINE_MS, &completion));
        assert_int_equal(completion.wr_id, round);
        assert_int_equal(verbsd_destroy(client->verbsd, loop.cq.id, 0, NULL), 2);
    }
}

static void a_cascade_purges_many_qps_and_spares_the_rest(void **state)
{
    struct client *client = *state, doomed = *client;
    struct loop kept = {0}, other;
    struct ibv_wc completions[64];

    expect_ok(verbsd_alloc_pd(client->verbsd, client->context, &doomed.pd));
    expect_ok(verbsd_reg_mr(client->verbsd, doomed.pd, client->buffer.addr, 8,
                            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE, &doomed.mr));
    expect_ok(loop_open(client, 64, &kept));
    other = kept;
    for (int index = 0; index < 20; index++) {
        expect_ok(loop_open(&doomed, 1, &other));
        expect_ok(post_write(client, kept.qp, index));
        expect_ok(post_write(&doomed, other.qp, 1000));
    }
    round_trip(client);
    assert_int_equal(verbsd_destroy(client->verbsd, doomed.pd.id, 0, NULL), 22);
    assert_int_equal(verbsd_poll_cq(client->verbsd, kept.cq, 64, completions), 20);
    for (int index = 0; index < 20; index++)
        assert_int_equal(completions[index].wr_id, index);
}

static void a_window_goes_with_the_region_it_is_bound_to(void **state)
{
    struct client *client = *state;
    struct verbsd_mw_bind bind = {.mr = client->mr,
                                  .addr = (uintptr_t)client->buffer.addr,
                                  .length = 8,
                                  .access = IBV_ACCESS_REMOTE_WRITE};
    struct loop loop = {0};
    verbsd_mw unbound;
    void *user_data;

    expect_ok(loop_open(client, 1, &loop));
    expect_ok(verbsd_alloc_mw(client->verbsd, client->pd, IBV_MW_TYPE_1, &bind.mw));
    expect_ok(verbsd_alloc_mw(client->verbsd, client->pd, IBV_MW_TYPE_1, &unbound));
    expect_ok(verbsd_bind_mw(client->verbsd, loop.qp, &bind, 0, IBV_SEND_SIGNALED));
    expect_ok(verbsd_wait_cq(client->verbsd, loop.cq, DEADLINE_MS, NULL));
    assert_int_equal(verbsd_destroy(client->verbsd, client->mr.id, 0, NULL), 2);
    expect_error(verbsd_get_user_data(client->verbsd, bind.mw.id, &user_data), ESTALE, "MW");
    expect_ok(verbsd_get_user_data(client->verbsd, unbound.id, &user_data));
}

static void events_of_a_destroyed_cq_are_skipped(void **state)
{
    struct client *client = *state;
    struct verbsd_cq_attr attr = {0};
    struct loop loops[2];
    void *user_data;
    verbsd_cq cq;

    expect_ok(verbsd_create_channel(client->verbsd, client->context, &attr.channel));
    for (int index = 0; index < 2; index++) {
        expect_ok(verbsd_create_cq(client->verbsd, client->context, 1, &attr, &loops[index].cq));
        expect_ok(verbsd_set_user_data(client->verbsd, loops[index].cq.id, &loops[index]));
        expect_ok(loop_open(client, 1, &loops[index]));
        expect_ok(verbsd_req_notify_cq(client->verbsd, loops[index].cq, 0));
        expect_ok(post_write(client, loops[index].qp, 0));
        expect_ok(verbsd_wait_cq(client->verbsd, loops[index].cq, DEADLINE_MS, NULL));
    }
    assert_int_equal(verbsd_destroy(client->verbsd, loops[0].cq.id, 0, NULL), 2);
    expect_ok(verbsd_get_cq_event(client->verbsd, attr.channel, DEADLINE_MS, &cq, &user_data));
    assert_ptr_equal(user_data, &loops[1]);
    expect_error(verbsd_get_cq_event(client->verbsd, attr.channel, 0, &cq, NULL), EAGAIN, "");
}

static void handles_of_another_connection_are_invalid_not_stale(void **state)
{
    struct client *client = *state, other;
    struct loop own = {0}, foreign = {0};
    verbsd_mr mr;

    client_open(&other);
    expect_ok(loop_open(client, 1, &own));
    expect_ok(loop_open(&other, 1, &foreign));
    expect_error(post_write(client, foreign.qp, 0), EINVAL, "no QP of this connection");
    expect_error(post_write(client, (verbsd_qp){.id = own.cq.id}, 0), EINVAL, "CQ");
    expect_error(post_write(client, (verbsd_qp){0}, 0), EINVAL, "no QP");
    expect_error(verbsd_reg_mr(client->verbsd, client->pd, other.buffer.addr, 8, 0, &mr), EINVAL,
                 "no buffer");
    client_close(&other);
}

static void a_buffer_is_mapped_until_it_is_freed(void **state)
{
    struct client client;

    client_open(&client);
    assert_int_equal(verbsd_destroy(client.verbsd, client.buffer.id, 0, NULL), 2);
    verbsd_disconnect(client.verbsd);
    memset(client.buffer.addr, 1, BUFFER_SIZE);
    expect_ok(verbsd_free_buffer(NULL, client.buffer));
    assert_int_equal(msync(client.buffer.addr, 1, MS_ASYNC), -1);
    expect_ok(verbsd_free_buffer(NULL, client.buffer));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(a_cascade_frees_rings_and_descriptors),
        client_test(reused_ring_memory_is_clean),
        client_test(a_cascade_purges_many_qps_and_spares_the_rest),
        client_test(a_window_goes_with_the_region_it_is_bound_to),
        client_test(events_of_a_destroyed_cq_are_skipped),
        client_test(handles_of_another_connection_are_invalid_not_stale),
        cmocka_unit_test(a_buffer_is_mapped_until_it_is_freed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
