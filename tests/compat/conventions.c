/* What programs rely on in libibverbs, and their mistakes that the drop-in must bear. */
#include "tests/compat/cases.h"
#include "util/macros.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static void expect_success(uint64_t wr_id)
{
    struct ibv_wc completion = loopback_wait(&pair);

    assert_int_equal(completion.status, IBV_WC_SUCCESS);
    assert_int_equal(completion.wr_id, wr_id);
}

static void expect_traffic(void)
{
    pair.memory[0]++;
    loopback_post_write(&pair, 1);
    expect_success(1);
    assert_int_equal(pair.memory[1], pair.memory[0]);
}

static void raise_cq_event(void)
{
    assert_int_equal(ibv_req_notify_cq(pair.cq, 0), 0);
    expect_traffic();
}

static void take_cq_event(void)
{
    struct ibv_cq *cq;
    void *cq_context;

    assert_int_equal(ibv_get_cq_event(pair.channel, &cq, &cq_context), 0);
    assert_ptr_equal(cq, pair.cq);
    assert_ptr_equal(cq_context, &pair);
}

static void destroy_queues(void)
{
    assert_int_equal(ibv_destroy_qp(pair.sender), 0);
    assert_int_equal(ibv_destroy_qp(pair.receiver), 0);
    assert_int_equal(ibv_destroy_cq(pair.cq), 0);
    pair.sender = pair.receiver = NULL;
    pair.cq = NULL;
}

static void destroys_out_of_order_are_busy_and_harmless(void **state)
{
    assert_int_equal(ibv_dealloc_pd(pair.pd), EBUSY);
    assert_int_equal(ibv_destroy_cq(pair.cq), EBUSY);
    assert_int_equal(ibv_destroy_comp_channel(pair.channel), EBUSY);
    expect_traffic();
}

static void children_may_be_destroyed_after_their_context(void **state)
{
    assert_int_equal(ibv_close_device(pair.context), 0);
    pair.context = NULL;
    assert_null_with(ibv_reg_mr(pair.pd, pair.memory, 1, 0), EIO);
}

static void surplus_acknowledgements_do_not_hang(void **state)
{
    raise_cq_event();
    take_cq_event();
    ibv_ack_cq_events(pair.cq, 5);
    ibv_ack_cq_events(pair.cq, 1);
}

static void an_acknowledgement_may_follow_the_destroy(void **state)
{
    struct ibv_cq *cq = pair.cq;

    raise_cq_event();
    take_cq_event();
    destroy_queues();
    ibv_ack_cq_events(cq, 1);
}

static atomic_bool event_taken, event_handled;

static void *handle_event_slowly(void *cq)
{
    take_cq_event();
    event_taken = true;
    usleep(50000);
    event_handled = true;
    ibv_ack_cq_events(cq, 1);
    return NULL;
}

static void a_destroy_waits_for_another_threads_event(void **state)
{
    pthread_t handler;
    uint64_t start;

    raise_cq_event();
    assert_int_equal(pthread_create(&handler, NULL, handle_event_slowly, pair.cq), 0);
    while (!event_taken)
        usleep(100);
    start = monotonic_ns();
    destroy_queues();
    /* It gives up after a second, which a loaded machine may take. */
    assert_true(event_handled || monotonic_ns() - start >= NS_PER_S);
    pthread_join(handler, NULL);
}

static void descriptors_block_until_told_not_to(void **state)
{
    struct pollfd channel = {.fd = pair.channel->fd, .events = POLLIN};
    const int descriptors[] = {pair.channel->fd, pair.context->async_fd};
    struct ibv_async_event event;
    struct ibv_cq *cq;
    void *cq_context;

    for (size_t i = 0; i < ARRAY_SIZE(descriptors); i++) {
        assert_false(fcntl(descriptors[i], F_GETFL) & O_NONBLOCK);
        assert_int_equal(fcntl(descriptors[i], F_SETFL, O_NONBLOCK), 0);
    }
    assert_int_equal(ibv_get_async_event(pair.context, &event), -1);
    assert_int_equal(errno, EAGAIN);
    assert_int_equal(poll(&channel, 1, 0), 0);

    raise_cq_event();
    assert_int_equal(poll(&channel, 1, 60000), 1);
    /* An unread event goes with its CQ. */
    destroy_queues();
    assert_int_equal(ibv_get_cq_event(pair.channel, &cq, &cq_context), -1);
    assert_int_equal(errno, EAGAIN);
}

static atomic_int wait_error;

static void *wait_for_async_event(void *unused)
{
    struct ibv_async_event event;

    wait_error = ibv_get_async_event(pair.context, &event) < 0 ? errno : -1;
    return NULL;
}

static void do_nothing(int number)
{
}

static void only_signals_without_restart_interrupt_a_wait(void **state)
{
    struct sigaction action = {.sa_handler = do_nothing, .sa_flags = SA_RESTART};
    pthread_t waiter;

    sigaction(SIGUSR1, &action, NULL);
    action.sa_flags = 0;
    sigaction(SIGUSR2, &action, NULL);
    assert_int_equal(pthread_create(&waiter, NULL, wait_for_async_event, NULL), 0);
    for (int i = 0; i < 20; i++, usleep(1000))
        pthread_kill(waiter, SIGUSR1);
    assert_int_equal(wait_error, 0);
    for (; !wait_error; usleep(1000))
        pthread_kill(waiter, SIGUSR2);
    assert_int_equal(wait_error, EINTR);
    pthread_join(waiter, NULL);
}

static void a_waiting_thread_can_be_cancelled(void **state)
{
    pthread_t waiter;
    void *result;

    assert_int_equal(pthread_create(&waiter, NULL, wait_for_async_event, NULL), 0);
    pthread_cancel(waiter);
    pthread_join(waiter, &result);
    assert_true(result == PTHREAD_CANCELED);
    expect_traffic();
}

static void an_async_event_points_at_its_object(void **state)
{
    struct ibv_async_event event;

    assert_int_equal(ibv_resize_cq(pair.cq, 1), 0);
    for (int i = 0; i <= pair.cq->cqe; i++)
        loopback_post_write(&pair, 1);
    /* The overrun may take the QPs down first. */
    for (;; ibv_ack_async_event(&event)) {
        assert_int_equal(ibv_get_async_event(pair.context, &event), 0);
        if (event.event_type != IBV_EVENT_QP_FATAL)
            break;
        assert_true(event.element.qp == pair.sender || event.element.qp == pair.receiver);
    }
    assert_int_equal(event.event_type, IBV_EVENT_CQ_ERR);
    assert_ptr_equal(event.element.cq, pair.cq);
    ibv_ack_async_event(&event);
    ibv_ack_async_event(&event);
}

static void a_long_list_stops_at_its_first_bad_request(void **state)
{
    struct ibv_send_wr list[LOOPBACK_DEPTH + 3], *bad = NULL;
    struct ibv_sge source;

    pair.memory[0] = 'x';
    for (size_t i = 0; i < ARRAY_SIZE(list); i++) {
        list[i] = loopback_write(&pair, &source, i + 1);
        list[i].next = i + 1 < ARRAY_SIZE(list) ? &list[i + 1] : NULL;
    }
    list[20].num_sge = 1000;
    assert_int_equal(ibv_post_send(pair.sender, list, &bad), EINVAL);
    assert_ptr_equal(bad, &list[20]);
    for (int i = 1; i <= 20; i++)
        expect_success(i);
    assert_int_equal(strlen(pair.memory), 21);
}

/* Unsignaled, so that their places in the queue stay taken. */
static void add_inline_writes(struct ibv_qp_ex *qp, int count, size_t offset, const char *text)
{
    char data[16] = "";

    for (int i = 0; i < count; i++) {
        qp->wr_flags = 0;
        ibv_wr_rdma_write(qp, pair.mr->rkey, (uintptr_t)pair.memory + offset);
        strncpy(data, text, sizeof(data) - 1);
        ibv_wr_set_inline_data(qp, data, sizeof(data));
        memset(data, '!', sizeof(data) - 1);
    }
}

static void a_batch_is_posted_whole_or_not_at_all(void **state)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(pair.sender);

    ibv_wr_start(qp);
    add_inline_writes(qp, LOOPBACK_DEPTH - 2, 100, "posted");
    assert_int_equal(ibv_wr_complete(qp), 0);

    ibv_wr_start(qp);
    add_inline_writes(qp, 1, 200, "aborted");
    ibv_wr_abort(qp);

    ibv_wr_start(qp);
    add_inline_writes(qp, 2, 200, "spoiled");
    ibv_wr_set_inline_data(qp, pair.memory, LOOPBACK_BYTES);
    assert_int_equal(ibv_wr_complete(qp), EINVAL);

    ibv_wr_start(qp);
    add_inline_writes(qp, 3, 200, "too many");
    assert_int_equal(ibv_wr_complete(qp), ENOMEM);

    expect_traffic();
    assert_string_equal(pair.memory + 100, "posted");
    assert_string_equal(pair.memory + 200, "");
}

static void sizes_are_rounded_up_and_reported(void **state)
{
    struct ibv_qp_init_attr init = {
        .send_cq = pair.cq, .recv_cq = pair.cq, .cap = {5, 3, 0, 0, 0}, .qp_type = IBV_QPT_RC};
    const struct ibv_qp_cap granted = {8, 4, 4, 1, 64};
    struct ibv_qp *qp = ibv_create_qp(pair.pd, &init);
    struct ibv_qp_attr attr;

    assert_non_null(qp);
    assert_memory_equal(&init.cap, &granted, sizeof(granted));
    assert_int_equal(ibv_query_qp(qp, &attr, IBV_QP_CAP, &init), 0);
    assert_memory_equal(&attr.cap, &granted, sizeof(granted));
    assert_null(ibv_qp_to_qp_ex(qp));
    assert_int_equal(pair.cq->cqe, 127);
    assert_int_equal(ibv_destroy_qp(qp), 0);
}

static void failures_keep_their_conventions(void **state)
{
    struct ibv_qp_init_attr raw = {.send_cq = pair.cq,
                                   .recv_cq = pair.cq,
                                   .cap = {1, 1, 1, 1, 0},
                                   .qp_type = IBV_QPT_RAW_PACKET};
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT};
    void *unreadable = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_port_attr port;
    union ibv_gid gid;

    assert_int_equal(ibv_query_port(pair.context, 99, &port), EINVAL);
    assert_int_equal(ibv_query_gid(pair.context, 99, 0, &gid), -1);
    assert_int_equal(ibv_get_pkey_index(pair.context, 1, 0xffff), 0);
    assert_int_equal(ibv_get_pkey_index(pair.context, 1, 0x1234), -1);
    assert_int_equal(ibv_modify_qp(pair.sender, &attr, IBV_QP_STATE), EINVAL);
    assert_int_equal(pair.sender->state, IBV_QPS_RTS);
    assert_null_with(ibv_create_cq(pair.context, -1, NULL, NULL, 0), EINVAL);
    assert_null_with(ibv_reg_mr(pair.pd, unreadable, 1, 0), EFAULT);

    assert_null_with(ibv_create_qp(pair.pd, &raw), EOPNOTSUPP);
    assert_null_with(ibv_alloc_null_mr(pair.pd), EOPNOTSUPP);
    assert_null_with(ibv_alloc_dm(pair.context, &(struct ibv_alloc_dm_attr){0}), EOPNOTSUPP);
}

static void a_region_can_be_registered_anew(void **state)
{
    char *old = pair.memory;

    pair.memory = calloc(1, LOOPBACK_BYTES);
    assert_int_equal(ibv_rereg_mr(pair.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, pair.memory,
                                  LOOPBACK_BYTES, 0),
                     0);
    free(old);
    assert_ptr_equal(pair.mr->addr, pair.memory);
    assert_int_equal(
        ibv_rereg_mr(pair.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE),
        IBV_REREG_MR_ERR_CMD);
    expect_traffic();
}

static void a_forked_child_gets_a_connection_of_its_own(void **state)
{
    pid_t child = fork();
    int status;

    if (child == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", true);
        assert_null_with(ibv_alloc_pd(pair.context), EACCES);
        loopback_close(&pair);
        loopback_open(&pair);
        expect_traffic();
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    expect_traffic();
}

static void closed_standard_streams_stay_closed(void **state)
{
    pid_t child = fork();
    int status;

    if (child == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", true);
        loopback_close(&pair);
        for (int fd = 0; fd <= STDERR_FILENO; fd++)
            close(fd);
        loopback_open(&pair);
        expect_traffic();
        for (int fd = 0; fd <= STDERR_FILENO; fd++)
            assert_int_equal(fcntl(fd, F_GETFD), -1);
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(destroys_out_of_order_are_busy_and_harmless),
        CASE(children_may_be_destroyed_after_their_context),
        CASE(surplus_acknowledgements_do_not_hang),
        CASE(an_acknowledgement_may_follow_the_destroy),
        CASE(a_destroy_waits_for_another_threads_event),
        CASE(descriptors_block_until_told_not_to),
        CASE(only_signals_without_restart_interrupt_a_wait),
        CASE(a_waiting_thread_can_be_cancelled),
        CASE(an_async_event_points_at_its_object),
        CASE(a_long_list_stops_at_its_first_bad_request),
        CASE(a_batch_is_posted_whole_or_not_at_all),
        CASE(sizes_are_rounded_up_and_reported),
        CASE(failures_keep_their_conventions),
        CASE(a_region_can_be_registered_anew),
        CASE(a_forked_child_gets_a_connection_of_its_own),
        CASE(closed_standard_streams_stay_closed),
    };

    return cmocka_run_group_tests(cases, NULL, NULL);
}
