/* Completions and events that wait for a worker to leave their context's memory. */
#include "tests/unit/soft/rig.h"

/* Binds and unbinds a window while an access is under way, which holds what completes later. */
static void fence(struct end *end)
{
    struct request bind = {
        .wr = {.opcode = IBV_WR_BIND_MW, .bind = {.mr = end->mr, .addr = end->iova, .length = 8}}};

    assert_ok(ops->alloc_mw(end->pd, IBV_MW_TYPE_1, &bind.wr.bind.mw, &error));
    post(end, bind);
    settle();
    end->copies.submitted++;
    assert_ok(ops->dealloc_mw(bind.wr.bind.mw, &error));
}

static void finish_accesses(struct end *end)
{
    struct list *barriers = &end->copies.barriers;

    end->copies.finished = end->copies.submitted;
    while (!list_is_empty(barriers)) {
        struct copy_barrier *barrier =
            container_of(list_shift(barriers), struct copy_barrier, link);

        barrier->passed(barrier);
    }
}

static struct end *new_fenced_end(void)
{
    struct end *end = open_end(ALICE);

    add_srq(end);
    add_qp(end, IBV_QPT_RC);
    bring_up(end, end, IBV_QPS_RTS);
    fence(end);
    return end;
}

static void completions_and_the_last_wqe_wait_for_the_worker(void **state)
{
    struct end *a = new_fenced_end();

    post_simple(a, a, IBV_WR_RDMA_WRITE, 8);
    post_simple(a, a, IBV_WR_RDMA_WRITE, BUFFER_SIZE + 1);
    expect_nothing(a);
    assert_int_equal(a->events[IBV_EVENT_QP_LAST_WQE_REACHED], 0);
    finish_accesses(a);
    expect(a, IBV_WC_SUCCESS);
    assert_says(expect(a, IBV_WC_LOC_PROT_ERR).reason, "1 byte past it");
    assert_int_equal(a->events[IBV_EVENT_QP_LAST_WQE_REACHED], 1);
}

static void a_held_completion_that_overruns_fails_its_qp(void **state)
{
    struct end *a = new_fenced_end();

    a->completions.room = 1;
    for (unsigned i = 0; i < 3; i++)
        post_simple(a, a, IBV_WR_RDMA_WRITE, 8);
    expect_nothing(a);
    finish_accesses(a);
    assert_int_equal(state_of(a), IBV_QPS_ERR);
    assert_int_equal(a->events[IBV_EVENT_QP_FATAL], 1);
    assert_int_equal(a->events[IBV_EVENT_QP_LAST_WQE_REACHED], 1);
}

static void a_reset_takes_back_a_held_event(void **state)
{
    struct end *a = new_fenced_end();

    assert_ok(move_to(a, IBV_QPS_ERR));
    assert_ok(move_to(a, IBV_QPS_RESET));
    finish_accesses(a);
    assert_int_equal(a->events[IBV_EVENT_QP_LAST_WQE_REACHED], 0);
}

static void an_overrun_does_not_fail_a_qp_that_was_reset_since(void **state)
{
    struct end *a = new_fenced_end();

    post_simple(a, a, IBV_WR_RDMA_WRITE, 8);
    settle();
    assert_ok(move_to(a, IBV_QPS_RESET));
    a->completions.room = 0;
    finish_accesses(a);
    assert_true(a->completions.overrun);
    assert_int_equal(state_of(a), IBV_QPS_RESET);
}

static void closing_a_context_cancels_its_wait(void **state)
{
    struct end *a = new_fenced_end();

    post_simple(a, a, IBV_WR_RDMA_WRITE, 8);
    settle();
    assert_false(list_is_empty(&a->copies.barriers));
    ops->close_context(a->context);
    a->context = NULL;
    assert_true(list_is_empty(&a->copies.barriers));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(completions_and_the_last_wqe_wait_for_the_worker),
        RIG_TEST(a_held_completion_that_overruns_fails_its_qp),
        RIG_TEST(a_reset_takes_back_a_held_event),
        RIG_TEST(an_overrun_does_not_fail_a_qp_that_was_reset_since),
        RIG_TEST(closing_a_context_cancels_its_wait),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
