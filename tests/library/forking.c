/* With the argument "orphan" it leaves a child behind, which lives until its input ends. */
#include "tests/library/fixture.h"

#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

static void use_parents_connection(struct client *client, struct loop loop)
{
    struct verbsd_async_event event = {0};
    struct ibv_wc completion;
    verbsd_pd pd;
    verbsd_cq cq;
    int result;
    void *tag;

    require(post_write(client, loop.qp, 99) == -ECHILD);
    require(strstr(verbsd_last_error(), "parent"));
    require(verbsd_poll_cq(client->verbsd, loop.cq, 1, &completion) == -ECHILD);
    require(verbsd_req_notify_cq(client->verbsd, loop.cq, 0) == -ECHILD);
    require(verbsd_alloc_pd(client->verbsd, client->context, &pd) == -ECHILD);
    require(verbsd_create_cq(client->verbsd, client->context, 1, NULL, &cq) == -ECHILD);
    require(verbsd_resize_cq(client->verbsd, loop.cq, 8) == -ECHILD);
    require(verbsd_submit_destroy(client->verbsd, loop.qp.id, 0, NULL) == -ECHILD);
    require(verbsd_complete(client->verbsd, 0, &tag, &result) == -ECHILD);
    require(verbsd_get_fd(client->verbsd) == -ECHILD);
    require(verbsd_get_async_event(client->verbsd, client->context, 0, &event) == -ECHILD);
    require(verbsd_destroy(client->verbsd, client->context.id, 0, NULL) == -ECHILD);
    require(!resident_ring_bytes());
}

static void run_child(struct client *inherited, struct loop inherited_loop)
{
    struct loop loop = {0};
    struct client own;

    use_parents_connection(inherited, inherited_loop);
    /* Its own rings may land at the addresses of its parent's. */
    client_open(&own);
    require(!loop_open(&own, 1, &loop));
    require(post_write(inherited, inherited_loop.qp, 99) == -ECHILD);
    verbsd_disconnect(inherited->verbsd);
    require(!post_write(&own, loop.qp, 1));
    require(!verbsd_wait_cq(own.verbsd, loop.cq, DEADLINE_MS, NULL));
    _exit(0);
}

static void check_child(struct client *client, pid_t (*make_child)(void))
{
    struct verbsd_async_event event = {0};
    struct ibv_wc completion;
    struct loop loop = {0};
    int status;
    pid_t child;

    expect_ok(loop_open(client, 2, &loop));
    expect_ok(post_write(client, loop.qp, 1));
    round_trip(client);
    child = make_child();
    if (!child)
        run_child(client, loop);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);

    expect_ok(post_write(client, loop.qp, 2));
    for (uint64_t expected = 1; expected <= 2; expected++) {
        expect_ok(verbsd_wait_cq(client->verbsd, loop.cq, DEADLINE_MS, &completion));
        assert_int_equal(completion.wr_id, expected);
    }
    expect_error(verbsd_get_async_event(client->verbsd, client->context, 0, &event), EAGAIN, "");
    round_trip(client);
}

static void a_child_is_refused_and_harms_nothing(void **state)
{
    check_child(*state, fork);
}

static void so_is_one_made_without_fork_handlers(void **state)
{
    check_child(*state, _Fork);
}

static void leave_orphan(void)
{
    struct client client;

    client_open(&client);
    if (!fork()) {
        getchar();
        puts("outlived");
        fflush(stdout);
    }
    _exit(0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        client_test(a_child_is_refused_and_harms_nothing),
        client_test(so_is_one_made_without_fork_handlers),
    };

    if (argc > 1 && !strcmp(argv[1], "orphan"))
        leave_orphan();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
