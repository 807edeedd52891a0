/* Usage: stalls DAEMON-PID. The cases stop that daemon, and `on_stall` continues it. */
#include "tests/library/fixture.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#define STALL_MS 400

static pid_t daemon_pid;
static uint64_t stopped_ns;
static int reports;

static void stop_daemon(void)
{
    stopped_ns = monotonic_ns();
    assert_int_equal(kill(daemon_pid, SIGSTOP), 0);
    wait_until_stopped(daemon_pid);
}

static void on_stall(const char *sentence, void *count)
{
    ++*(int *)count;
    require(!kill(daemon_pid, SIGCONT));
    require(strstr(sentence, getenv("VERBSD_SOCKET")) && strstr(sentence, "0.4 s"));
    require(monotonic_ns() - stopped_ns >= STALL_MS / 2 * NS_PER_MS);
}

static const struct verbsd_options options = {
    .stall_ms = STALL_MS, .on_stall = on_stall, .user_data = &reports};

static int setup(void **state)
{
    static struct client client;

    reports = 0;
    client_open_with(&client, &options);
    *state = &client;
    return 0;
}

#define stall_test(function) cmocka_unit_test_setup_teardown(function, setup, client_teardown)

static void in_the_handshake(void **state)
{
    struct verbsd *connection;

    stop_daemon();
    expect_ok(verbsd_connect_with(NULL, &options, &connection));
    assert_int_equal(reports, 1);
    verbsd_disconnect(connection);
}

static void in_a_request_and_only_once(void **state)
{
    struct client *client = *state;

    stop_daemon();
    round_trip(client);
    assert_int_equal(reports, 1);

    stop_daemon();
    expect_ok(verbsd_set_timeout(client->verbsd, 2 * STALL_MS));
    expect_error(verbsd_list_devices(client->verbsd, NULL, 0, 0), ETIMEDOUT, "800 ms");
    assert_int_equal(kill(daemon_pid, SIGCONT), 0);
    assert_int_equal(reports, 1);
}

static void in_polls_but_not_while_the_daemon_is_only_idle(void **state)
{
    struct client *client = *state;
    struct loop loop = {0};

    expect_ok(loop_open(client, 1, &loop));
    expect_error(verbsd_wait_cq(client->verbsd, loop.cq, 2 * STALL_MS, NULL), EAGAIN, "");
    assert_int_equal(reports, 0);

    stop_daemon();
    expect_ok(post_write(client, loop.qp, 1));
    expect_ok(verbsd_wait_cq(client->verbsd, loop.cq, DEADLINE_MS, NULL));
    assert_int_equal(reports, 1);
}

static void a_handler_needs_a_time(void **state)
{
    struct verbsd *connection;

    expect_error(
        verbsd_connect_with(NULL, &(struct verbsd_options){.on_stall = on_stall}, &connection),
        EINVAL, "stall_ms");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(in_the_handshake),
        stall_test(in_a_request_and_only_once),
        stall_test(in_polls_but_not_while_the_daemon_is_only_idle),
        cmocka_unit_test(a_handler_needs_a_time),
    };

    require(argc == 2);
    daemon_pid = (pid_t)strtol(argv[1], NULL, 10);
    require(daemon_pid > 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
