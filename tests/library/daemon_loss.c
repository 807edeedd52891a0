/* Usage: daemon_loss CASE DAEMON-PID. Each case stops or ends that daemon. */
#include "tests/library/fixture.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static pid_t daemon_pid;
static const char *socket_path;

static void stop_daemon(void)
{
    assert_int_equal(kill(daemon_pid, SIGSTOP), 0);
    wait_until_stopped(daemon_pid);
}

static void lose_daemon_while_spinning(struct client *client, int signal)
{
    uint64_t deadline = monotonic_ns() + DEADLINE_MS * NS_PER_MS;
    struct loop loop = {0}, idle = {0};
    struct ibv_wc completion;
    int result, descriptors;
    verbsd_pd pd;

    expect_ok(loop_open(client, 2, &loop));
    expect_ok(loop_open(client, 8192, &idle));
    expect_ok(post_write(client, loop.qp, 5));
    round_trip(client);
    assert_int_equal(kill(daemon_pid, signal), 0);
    do
        result = verbsd_poll_cq(client->verbsd, idle.cq, 1, &completion);
    while (!result && monotonic_ns() < deadline);
    expect_error(result, ENOTCONN, socket_path);

    assert_int_equal(verbsd_poll_cq(client->verbsd, loop.cq, 1, &completion), 1);
    assert_int_equal(*(uint64_t *)client->buffer.addr, 5);
    expect_error(verbsd_poll_cq(client->verbsd, loop.cq, 1, &completion), ENOTCONN, socket_path);
    expect_error(post_write(client, loop.qp, 6), ENOTCONN, socket_path);
    expect_error(verbsd_req_notify_cq(client->verbsd, loop.cq, 0), ENOTCONN, socket_path);
    expect_error(verbsd_alloc_pd(client->verbsd, client->context, &pd), ENOTCONN, socket_path);

    descriptors = count_descriptors();
    assert_true(resident_ring_bytes() > BUFFER_SIZE);
    expect_error(verbsd_destroy(client->verbsd, client->context.id, 0, NULL), ENOTCONN,
                 socket_path);
    assert_int_equal(count_descriptors(), descriptors - 1);
    assert_true(resident_ring_bytes() < BUFFER_SIZE / 4);
    expect_ok(verbsd_free_buffer(client->verbsd, client->buffer));
}

static void killed_while_spinning(void **state)
{
    lose_daemon_while_spinning(*state, SIGKILL);
}

static void terminated_while_spinning(void **state)
{
    lose_daemon_while_spinning(*state, SIGTERM);
}

static void *wait_for_event(void *argument)
{
    struct verbsd_async_event event = {0};
    struct client *client = argument;

    require(verbsd_get_async_event(client->verbsd, client->context, -1, &event) == -ENOTCONN);
    return NULL;
}

static void *wait_for_reply(void *argument)
{
    struct client *client = argument;

    require(verbsd_list_devices(client->verbsd, NULL, 0, 0) == -ENOTCONN);
    require(strstr(verbsd_last_error(), socket_path));
    return NULL;
}

static void killed_while_waiting(void **state)
{
    struct client *client = *state;
    struct pollfd loop = {.fd = verbsd_get_fd(client->verbsd), .events = POLLIN};
    pthread_t threads[3];
    verbsd_pd pd;
    int result;
    void *tag;

    stop_daemon();
    expect_ok(verbsd_submit_alloc_pd(client->verbsd, client->context, &pd, &pd));
    for (size_t index = 0; index < ARRAY_SIZE(threads); index++)
        pthread_create(&threads[index], NULL, index ? wait_for_reply : wait_for_event, client);
    usleep(50000); /* Most likely they are waiting by now; the results are the same if not. */
    assert_int_equal(kill(daemon_pid, SIGKILL), 0);
    for (size_t index = 0; index < ARRAY_SIZE(threads); index++)
        pthread_join(threads[index], NULL);

    assert_int_equal(poll(&loop, 1, DEADLINE_MS), 1);
    expect_ok(verbsd_complete(client->verbsd, 0, &tag, &result));
    expect_error(result, ENOTCONN, socket_path);
    expect_error(verbsd_complete(client->verbsd, -1, &tag, &result), ENOTCONN, socket_path);
}

static void stopped_with_timeout(void **state)
{
    struct client *client = *state;
    uint64_t start = monotonic_ns();
    verbsd_pd pd;

    stop_daemon();
    expect_ok(verbsd_set_timeout(client->verbsd, 100));
    expect_error(verbsd_alloc_pd(client->verbsd, client->context, &pd), ETIMEDOUT, socket_path);
    assert_true(monotonic_ns() - start >= 100 * NS_PER_MS);
    assert_int_equal(kill(daemon_pid, SIGCONT), 0);
    expect_error(verbsd_alloc_pd(client->verbsd, client->context, &pd), ENOTCONN, "100 ms");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        client_test(killed_while_spinning),
        client_test(terminated_while_spinning),
        client_test(killed_while_waiting),
        client_test(stopped_with_timeout),
    };

    require(argc == 3);
    cmocka_set_test_filter(argv[1]);
    daemon_pid = (pid_t)strtol(argv[2], NULL, 10);
    socket_path = getenv("VERBSD_SOCKET");
    require(daemon_pid > 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
