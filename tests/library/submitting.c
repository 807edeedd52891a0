/* Requests that do not wait, and the other ways to hand over many things at once. */
#include "tests/library/fixture.h"

#include <poll.h>

#define LIMIT 4096

static bool becomes_ready(struct verbsd *verbsd, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = verbsd_get_fd(verbsd), .events = POLLIN}, 1, timeout_ms) ==
           1;
}

/* As an event loop does it: only when the descriptor is ready, and never waiting inside. */
static int complete_in_loop(struct verbsd *verbsd, const void *expected_tag)
{
    int result, error;
    void *tag;

    do {
        assert_true(becomes_ready(verbsd, DEADLINE_MS));
        error = verbsd_complete(verbsd, 0, &tag, &result);
    } while (error == -EAGAIN);
    expect_ok(error);
    assert_ptr_equal(tag, expected_tag);
    return result;
}

static void every_kind_of_submit_completes(void **state)
{
    struct client *client = *state;
    struct verbsd *verbsd = client->verbsd;
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1}, queried;
    struct verbsd_qp_attr attr = {.type = IBV_QPT_UD, .cap = {1, 1, 1, 1, 0}};
    verbsd_context context;
    verbsd_mr mr;
    verbsd_ah ah;
    verbsd_qp qp;

    expect_ok(verbsd_submit_open_device(verbsd, "soft0", &context, &context));
    expect_ok(complete_in_loop(verbsd, &context));
    expect_ok(verbsd_submit_alloc_pd(verbsd, context, &attr.pd, &attr.pd));
    expect_ok(verbsd_submit_create_cq(verbsd, context, 4, NULL, &attr.send_cq, &attr.send_cq));
    expect_ok(complete_in_loop(verbsd, &attr.pd));
    expect_ok(complete_in_loop(verbsd, &attr.send_cq));
    attr.recv_cq = attr.send_cq;
    expect_ok(verbsd_submit_reg_mr(verbsd, attr.pd, client->buffer.addr, 64, 0, &mr, &mr));
    expect_ok(verbsd_submit_create_ah(verbsd, attr.pd,
                                      &(struct ibv_ah_attr){.dlid = 1, .port_num = 1}, &ah, &ah));
    expect_ok(verbsd_submit_create_qp(verbsd, &attr, &qp, &qp));
    expect_ok(complete_in_loop(verbsd, &mr));
    expect_ok(complete_in_loop(verbsd, &ah));
    expect_ok(complete_in_loop(verbsd, &qp));

    expect_ok(verbsd_submit_modify_qp(
        verbsd, qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, &init));
    expect_ok(verbsd_query_qp(verbsd, qp, &queried));
    assert_int_equal(queried.qp_state, IBV_QPS_INIT);
    /* The blocking call read that reply, so only the library can make the descriptor ready. */
    expect_ok(complete_in_loop(verbsd, &init));

    expect_ok(verbsd_submit_destroy(verbsd, context.id, 0, NULL));
    assert_int_equal(complete_in_loop(verbsd, NULL), 6);
    assert_false(becomes_ready(verbsd, 0));
}

static void a_result_is_written_only_when_it_is_taken(void **state)
{
    struct client *client = *state;
    verbsd_pd pd = {0};

    expect_ok(verbsd_submit_alloc_pd(client->verbsd, client->context, &pd, NULL));
    round_trip(client);
    assert_int_equal(pd.id, 0);
    expect_ok(complete_in_loop(client->verbsd, NULL));
    assert_int_not_equal(pd.id, 0);
}

static void each_failure_keeps_its_sentence(void **state)
{
    struct verbsd *verbsd = ((struct client *)*state)->verbsd;
    verbsd_context first, second;

    expect_ok(verbsd_submit_open_device(verbsd, "absent1", &first, &first));
    expect_ok(verbsd_submit_open_device(verbsd, "absent2", &second, &second));
    expect_error(complete_in_loop(verbsd, &first), ENODEV, "absent1");
    expect_error(complete_in_loop(verbsd, &second), ENODEV, "absent2");
}

static void the_limit_holds_and_order_is_kept(void **state)
{
    static verbsd_pd pds[LIMIT];
    struct client *client = *state;
    int result;
    void *tag;

    for (int index = 0; index < LIMIT; index++)
        expect_ok(
            verbsd_submit_alloc_pd(client->verbsd, client->context, &pds[index], &pds[index]));
    expect_error(verbsd_submit_destroy(client->verbsd, client->pd.id, 0, NULL), EAGAIN, "4096");
    for (int index = 0; index < LIMIT; index++)
        expect_ok(complete_in_loop(client->verbsd, &pds[index]));
    expect_error(verbsd_complete(client->verbsd, 1, &tag, &result), EAGAIN, "");
}

/* Long requests and their refusals fill both directions of the socket. */
static void a_blocking_call_gets_past_full_buffers(void **state)
{
    struct client *client = *state;
    struct ibv_qp_attr attr;

    memset(&attr, 0x7f, sizeof(attr));
    for (int index = 0; index < LIMIT; index++)
        expect_ok(verbsd_submit_modify_qp(client->verbsd, (verbsd_qp){.id = 1}, &attr, 0, NULL));
    round_trip(client);
    for (int index = 0; index < LIMIT; index++)
        expect_error(complete_in_loop(client->verbsd, NULL), EINVAL, "");
}

static void disconnecting_frees_what_is_uncompleted(void **state)
{
    int before = count_descriptors();
    verbsd_context contexts[2];
    struct client client;
    verbsd_cq cq;

    client_open(&client);
    expect_ok(verbsd_submit_open_device(client.verbsd, "soft0", &contexts[0], NULL));
    expect_ok(verbsd_submit_create_cq(client.verbsd, client.context, 4, NULL, &cq, NULL));
    expect_ok(verbsd_submit_open_device(client.verbsd, "soft0", &contexts[1], NULL));
    assert_true(verbsd_get_fd(client.verbsd) >= 0);
    client_close(&client);
    assert_int_equal(count_descriptors(), before);
    assert_int_equal(resident_ring_bytes(), 0);
}

static void post_send_all_posts_all_or_none(void **state)
{
    struct client *client = *state;
    struct verbsd_send_wr requests[3];
    struct ibv_wc completion;
    struct loop loop = {0};

    expect_ok(loop_open(client, 2, &loop));
    for (int index = 0; index < 3; index++)
        requests[index] = (struct verbsd_send_wr){.next = index < 2 ? &requests[index + 1] : NULL,
                                                  .wr_id = index,
                                                  .opcode = IBV_WR_RDMA_WRITE,
                                                  .send_flags = IBV_SEND_SIGNALED};
    expect_error(verbsd_post_send_all(client->verbsd, loop.qp, requests), ENOMEM, "full");
    expect_ok(verbsd_post_send_all(client->verbsd, loop.qp, &requests[1]));
    for (uint64_t expected = 1; expected < 3; expected++) {
        expect_ok(verbsd_wait_cq(client->verbsd, loop.cq, DEADLINE_MS, &completion));
        assert_int_equal(completion.wr_id, expected);
    }
}

/* There are 256 kick slots. */
static void more_queues_than_kick_slots_are_all_served(void **state)
{
    static struct loop loops[300];
    struct client *client = *state;

    for (size_t index = 0; index < ARRAY_SIZE(loops); index++)
        expect_ok(loop_open(client, 1, &loops[index]));
    for (size_t index = 0; index < ARRAY_SIZE(loops); index++)
        expect_ok(post_write(client, loops[index].qp, index));
    for (size_t index = 0; index < ARRAY_SIZE(loops); index++)
        expect_ok(verbsd_wait_cq(client->verbsd, loops[index].cq, DEADLINE_MS, NULL));
}

static void structs_of_a_later_release_work_unless_they_use_more(void **state)
{
    struct client *client = *state;
    struct {
        struct verbsd_cq_attr attr;
        uint64_t later;
    } grown = {.attr.size = sizeof(grown)};
    verbsd_cq cq;

    expect_ok(verbsd_create_cq(client->verbsd, client->context, 1, &grown.attr, &cq));
    grown.later = 1;
    expect_error(verbsd_create_cq(client->verbsd, client->context, 1, &grown.attr, &cq), EOPNOTSUPP,
                 "verbsd_cq_attr");
    grown.attr.size = 8;
    expect_error(verbsd_create_cq(client->verbsd, client->context, 1, &grown.attr, &cq), EINVAL,
                 "verbsd_cq_attr");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(every_kind_of_submit_completes),
        client_test(a_result_is_written_only_when_it_is_taken),
        client_test(each_failure_keeps_its_sentence),
        client_test(the_limit_holds_and_order_is_kept),
        client_test(a_blocking_call_gets_past_full_buffers),
        cmocka_unit_test(disconnecting_frees_what_is_uncompleted),
        client_test(post_send_all_posts_all_or_none),
        client_test(more_queues_than_kick_slots_are_all_served),
        client_test(structs_of_a_later_release_work_unless_they_use_more),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
