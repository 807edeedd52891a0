/* What the library spares the program that it is in. */
#include "tests/library/fixture.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#include <verbsd_cm.h>

static void destroying_a_zeroed_handle_does_nothing(void **state)
{
    struct client *client = *state;
    int result = -1;
    void *tag;

    expect_ok(verbsd_destroy(client->verbsd, 0, 0, NULL));
    expect_ok(verbsd_free_buffer(client->verbsd, (verbsd_buffer){0}));
    expect_ok(verbsd_close_endpoint(client->verbsd, &(struct verbsd_endpoint){0}));
    expect_ok(verbsd_submit_destroy(client->verbsd, 0, 0, client));
    expect_ok(verbsd_complete(client->verbsd, DEADLINE_MS, &tag, &result));
    assert_ptr_equal(tag, client);
    expect_ok(result);
}

static void closed_standard_streams_stay_closed(void **state)
{
    pid_t child = fork();
    int status;

    if (child == 0) {
        verbsd_cm_channel cm_channel;
        verbsd_channel channel;
        struct loop loop = {0};
        struct client client;

        for (int fd = 0; fd <= STDERR_FILENO; fd++)
            close(fd);
        client_open(&client);
        require(!loop_open(&client, 1, &loop));
        require(!verbsd_create_channel(client.verbsd, client.context, &channel));
        require(!verbsd_cm_create_channel(client.verbsd, &cm_channel));
        require(verbsd_get_fd(client.verbsd) > STDERR_FILENO);
        for (int fd = 0; fd <= STDERR_FILENO; fd++)
            require(fcntl(fd, F_GETFD) < 0);
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static long page_faults(void)
{
    struct rusage usage;

    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt;
}

static void oversized_queues_are_refused_before_their_memory_is_taken(void **state)
{
    struct client *client = *state;
    struct verbsd_qp_attr qp_attr = {.pd = client->pd, .type = IBV_QPT_RC};
    struct verbsd_srq_attr srq_attr = {.max_sge = 32};
    struct ibv_device_attr device;
    verbsd_srq srq;
    verbsd_cq cq;
    verbsd_qp qp;
    long before;

    expect_ok(verbsd_query_device(client->verbsd, client->context, &device));
    expect_ok(verbsd_create_cq(client->verbsd, client->context, 1, NULL, &cq));
    qp_attr.send_cq = qp_attr.recv_cq = cq;
    before = page_faults();
    expect_error(verbsd_create_cq(client->verbsd, client->context, device.max_cqe + 1, NULL, &cq),
                 EINVAL, "cqe");
    expect_error(verbsd_resize_cq(client->verbsd, cq, device.max_cqe + 1), EINVAL, "cqe");
    qp_attr.cap = (struct ibv_qp_cap){.max_send_wr = device.max_qp_wr + 1, .max_send_sge = 32};
    expect_error(verbsd_create_qp(client->verbsd, &qp_attr, &qp), EINVAL, "max_send_wr");
    qp_attr.cap = (struct ibv_qp_cap){.max_recv_wr = device.max_qp_wr + 1, .max_recv_sge = 32};
    expect_error(verbsd_create_qp(client->verbsd, &qp_attr, &qp), EINVAL, "max_recv_wr");
    srq_attr.max_wr = device.max_srq_wr + 1;
    expect_error(verbsd_create_srq(client->verbsd, client->pd, &srq_attr, &srq), EINVAL, "max_wr");
    assert_in_range(page_faults() - before, 0, 500);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(destroying_a_zeroed_handle_does_nothing),
        cmocka_unit_test(closed_standard_streams_stay_closed),
        client_test(oversized_queues_are_refused_before_their_memory_is_taken),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
