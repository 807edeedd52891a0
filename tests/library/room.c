/* When a place in a work queue is free again, with VERBSD_FREE_ON_POLL and without. */
#include "tests/library/fixture.h"

#include <pthread.h>
#include <sched.h>

#define DEPTH 8
#define THREADED_WRITES 20000

static int free_on_poll_setup(void **state)
{
    static struct client client;

    client_open_with(&client, &(struct verbsd_options){.flags = VERBSD_FREE_ON_POLL});
    *state = &client;
    return 0;
}

#define free_on_poll_test(function)                                                                \
    cmocka_unit_test_setup_teardown(function, free_on_poll_setup, client_teardown)

/* Its sends complete on a CQ of their own, which nothing looks at. */
static struct loop open_receiver(const struct client *client, verbsd_srq srq, uint32_t cqe)
{
    struct verbsd_qp_attr attr = {.type = IBV_QPT_RC,
                                  .pd = client->pd,
                                  .srq = srq,
                                  .cap = {.max_send_wr = 8 * DEPTH, .max_recv_wr = DEPTH}};
    struct loop loop;

    expect_ok(verbsd_create_cq(client->verbsd, client->context, 8 * DEPTH, NULL, &attr.send_cq));
    expect_ok(verbsd_create_cq(client->verbsd, client->context, cqe, NULL, &attr.recv_cq));
    expect_ok(verbsd_create_qp(client->verbsd, &attr, &loop.qp));
    loop.cq = attr.recv_cq;
    expect_ok(connect_to_itself(client, loop.qp));
    return loop;
}

/* Lets the device finish what was posted, and puts the completions in the CQ, as a resize must. */
static void finish(const struct client *client, verbsd_cq cq, uint32_t cqe)
{
    round_trip(client);
    round_trip(client);
    verbsd_resize_cq(client->verbsd, cq, cqe);
}

static void set_state(const struct client *client, verbsd_qp qp, enum ibv_qp_state state)
{
    expect_ok(verbsd_modify_qp(client->verbsd, qp, &(struct ibv_qp_attr){.qp_state = state},
                               IBV_QP_STATE));
}

static int post_empty(const struct client *client, verbsd_qp qp, enum ibv_wr_opcode opcode,
                      unsigned flags)
{
    return verbsd_post_send(client->verbsd, qp,
                            &(struct verbsd_send_wr){.opcode = opcode, .send_flags = flags}, NULL);
}

/* These give how many requests fitted. Each is completed, if it can be, before the next. */

static int fill_sends(const struct client *client, struct loop loop, int signal_every)
{
    int count = 0, result;

    while (!(result = post_empty(client, loop.qp, IBV_WR_RDMA_WRITE,
                                 (count + 1) % signal_every ? 0 : IBV_SEND_SIGNALED))) {
        assert_true(++count <= DEPTH);
        finish(client, loop.cq, DEPTH);
    }
    expect_error(result, ENOMEM, "send queue is full");
    return count;
}

static int fill_receives(const struct client *client, verbsd_qp qp, verbsd_srq srq)
{
    const struct ibv_recv_wr request = {0};
    int count = 0, result;

    while (!(result = srq.id ? verbsd_post_srq_recv(client->verbsd, srq, &request, NULL)
                             : verbsd_post_recv(client->verbsd, qp, &request, NULL)))
        assert_true(++count <= DEPTH);
    expect_error(result, ENOMEM, "receive queue is full");
    return count;
}

static void use_receives(const struct client *client, struct loop loop, int count, uint32_t cqe)
{
    while (count--)
        expect_ok(post_empty(client, loop.qp, IBV_WR_SEND, 0));
    finish(client, loop.cq, cqe);
}

static void take(const struct client *client, verbsd_cq cq, int count, enum ibv_wc_status status)
{
    struct ibv_wc completion;

    while (count--) {
        assert_int_equal(verbsd_wait_cq(client->verbsd, cq, DEADLINE_MS, &completion),
                         status == IBV_WC_SUCCESS ? 0 : -EIO);
        assert_int_equal(completion.status, status);
        assert_true((completion.opcode & IBV_WC_RECV) || completion.src_qp == 0);
    }
}

static void by_default_a_completion_makes_room(void **state)
{
    struct client *client = *state;
    struct loop loop = {0};

    expect_ok(verbsd_create_cq(client->verbsd, client->context, 2 * DEPTH, NULL, &loop.cq));
    expect_ok(loop_open(client, DEPTH, &loop));
    for (int i = 0; i < 2 * DEPTH; i++) {
        expect_ok(post_write(client, loop.qp, i));
        finish(client, loop.cq, 2 * DEPTH);
    }
}

static void a_poll_frees_a_send_and_the_unsignaled_before_it(void **state)
{
    for (int every = 1; every <= DEPTH; every *= 2) {
        struct loop loop = {0};

        expect_ok(loop_open(*state, DEPTH, &loop));
        assert_int_equal(fill_sends(*state, loop, every), DEPTH);
        for (int round = 0; round < 2 * DEPTH; round++) {
            take(*state, loop.cq, 1, IBV_WC_SUCCESS);
            assert_int_equal(fill_sends(*state, loop, every), every);
        }
    }
}

static void a_flushed_send_is_freed_by_its_own_completion(void **state)
{
    struct loop loop = {0};

    expect_ok(loop_open(*state, DEPTH, &loop));
    set_state(*state, loop.qp, IBV_QPS_ERR);
    assert_int_equal(fill_sends(*state, loop, 4), DEPTH);
    take(*state, loop.cq, 3, IBV_WC_WR_FLUSH_ERR);
    assert_int_equal(fill_sends(*state, loop, 4), 3);
}

static void a_reset_frees_every_place(void **state)
{
    struct loop loop = {0};

    expect_ok(loop_open(*state, DEPTH, &loop));
    for (int round = 0; round < 3; round++) {
        /* Six have unpolled completions, and two will never have any. */
        assert_int_equal(fill_sends(*state, loop, 3), DEPTH);
        assert_int_equal(fill_receives(*state, loop.qp, (verbsd_srq){0}), 1);
        set_state(*state, loop.qp, IBV_QPS_RESET);
        expect_ok(connect_to_itself(*state, loop.qp));
    }
}

static void a_new_qp_inherits_nothing(void **state)
{
    struct client *client = *state;
    struct loop loop = {0};

    for (int round = 0; round < 3; round++) {
        expect_ok(loop_open(client, DEPTH, &loop));
        assert_int_equal(fill_sends(client, loop, 1), DEPTH);
        take(client, loop.cq, 2, IBV_WC_SUCCESS);
        assert_int_equal(verbsd_destroy(client->verbsd, loop.qp.id, 0, NULL), 1);
    }
}

static verbsd_srq create_srq(const struct client *client)
{
    verbsd_srq srq;

    expect_ok(verbsd_create_srq(client->verbsd, client->pd,
                                &(struct verbsd_srq_attr){.max_wr = DEPTH, .max_sge = 1}, &srq));
    return srq;
}

static void a_poll_frees_a_receive(void **state)
{
    const verbsd_srq srqs[] = {{0}, create_srq(*state)};

    for (size_t i = 0; i < ARRAY_SIZE(srqs); i++) {
        struct loop loop = open_receiver(*state, srqs[i], DEPTH);

        assert_int_equal(fill_receives(*state, loop.qp, srqs[i]), DEPTH);
        use_receives(*state, loop, DEPTH, DEPTH);
        assert_int_equal(fill_receives(*state, loop.qp, srqs[i]), 0);
        take(*state, loop.cq, 3, IBV_WC_SUCCESS);
        assert_int_equal(fill_receives(*state, loop.qp, srqs[i]), 3);
    }
}

static void completions_that_cannot_be_polled_free_an_srq(void **state)
{
    struct client *client = *state;
    verbsd_srq srq = create_srq(client);
    struct loop reset = open_receiver(client, srq, DEPTH), gone = open_receiver(client, srq, DEPTH);
    struct loop without_cq = open_receiver(client, srq, DEPTH),
                small = open_receiver(client, srq, 1);

    assert_int_equal(fill_receives(client, gone.qp, srq), DEPTH);
    use_receives(client, reset, 1, DEPTH);
    use_receives(client, gone, 2, DEPTH);
    use_receives(client, without_cq, 3, DEPTH);
    assert_int_equal(fill_receives(client, gone.qp, srq), 0);

    set_state(client, reset.qp, IBV_QPS_RESET);
    assert_int_equal(fill_receives(client, gone.qp, srq), 1);
    assert_int_equal(verbsd_destroy(client->verbsd, gone.qp.id, 0, NULL), 1);
    assert_int_equal(fill_receives(client, gone.qp, srq), 2);
    assert_int_equal(verbsd_destroy(client->verbsd, without_cq.cq.id, 0, NULL), 2);
    assert_int_equal(fill_receives(client, gone.qp, srq), 3);
    /* The second overruns the CQ. */
    use_receives(client, small, 1, 1);
    use_receives(client, small, 1, 1);
    assert_int_equal(fill_receives(client, gone.qp, srq), 1);
}

struct shared_loop {
    struct client *client;
    struct loop loop;
};

static void *post_until_done(void *argument)
{
    const struct shared_loop *shared = argument;

    for (int posted = 0; posted < THREADED_WRITES;) {
        int result = post_write(shared->client, shared->loop.qp, posted);

        require(!result || result == -ENOMEM);
        if (result)
            sched_yield();
        else
            posted++;
    }
    return NULL;
}

static void posters_cannot_overrun_another_threads_cq(void **state)
{
    struct shared_loop shared = {.client = *state};
    pthread_t threads[2];

    expect_ok(loop_open(shared.client, DEPTH, &shared.loop));
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        pthread_create(&threads[i], NULL, post_until_done, &shared);
    for (size_t i = 0; i < ARRAY_SIZE(threads) * THREADED_WRITES; i++)
        require(!verbsd_wait_cq(shared.client->verbsd, shared.loop.cq, DEADLINE_MS, NULL));
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        pthread_join(threads[i], NULL);
}

static void unknown_flags_are_refused(void **state)
{
    struct verbsd *connection;

    expect_error(verbsd_connect_with(NULL, &(struct verbsd_options){.flags = 6}, &connection),
                 EINVAL, "0x6");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(by_default_a_completion_makes_room),
        free_on_poll_test(a_poll_frees_a_send_and_the_unsignaled_before_it),
        free_on_poll_test(a_flushed_send_is_freed_by_its_own_completion),
        free_on_poll_test(a_reset_frees_every_place),
        free_on_poll_test(a_new_qp_inherits_nothing),
        free_on_poll_test(a_poll_frees_a_receive),
        free_on_poll_test(completions_that_cannot_be_polled_free_an_srq),
        free_on_poll_test(posters_cannot_overrun_another_threads_cq),
        cmocka_unit_test(unknown_flags_are_refused),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
