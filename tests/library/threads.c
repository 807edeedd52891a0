/* Threads that share a connection. Meant for ThreadSanitizer. */
#include "tests/library/fixture.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#define ROUNDS 40
#define WRITES 4000
#define DEPTH 64

struct shared {
    struct client *client;
    verbsd_channel channel;
    _Atomic uint64_t qp, cq, overrun_cq;
    atomic_uint posters, completed;
    atomic_bool done;
    atomic_uchar seen[2 * WRITES];
};

struct team {
    pthread_t threads[8];
    size_t count;
};

static void start(struct team *team, int count, void *(*work)(void *), struct shared *shared)
{
    while (count--)
        require(!pthread_create(&team->threads[team->count++], NULL, work, shared));
}

static void join(struct team *team)
{
    while (team->count)
        pthread_join(team->threads[--team->count], NULL);
}

static void *post_own_numbers(void *argument)
{
    struct shared *shared = argument;
    unsigned first = shared->posters++ * WRITES;

    for (unsigned number = first; number < first + WRITES; number++) {
        int error;

        while ((error = post_write(shared->client, (verbsd_qp){.id = shared->qp}, number)) ==
               -ENOMEM)
            sched_yield();
        require(!error);
    }
    return NULL;
}

static void *poll_each_once(void *argument)
{
    struct shared *shared = argument;
    struct ibv_wc completions[4];

    while (shared->completed < 2 * WRITES) {
        int count = verbsd_poll_cq(shared->client->verbsd, (verbsd_cq){shared->cq}, 4, completions);

        require(count >= 0);
        for (int index = 0; index < count; index++)
            require(!completions[index].status && !shared->seen[completions[index].wr_id]++);
        shared->completed += count;
    }
    return NULL;
}

static void posting_polling_and_resizing_lose_nothing(void **state)
{
    static struct shared shared;
    struct client *client = shared.client = *state;
    struct team team = {0};
    struct loop loop = {0};

    expect_ok(verbsd_create_cq(client->verbsd, client->context, 2 * WRITES, NULL, &loop.cq));
    expect_ok(loop_open(client, DEPTH, &loop));
    shared.qp = loop.qp.id;
    shared.cq = loop.cq.id;
    start(&team, 2, post_own_numbers, &shared);
    start(&team, 2, poll_each_once, &shared);
    for (unsigned round = 0; round < ROUNDS; round++)
        require(!verbsd_resize_cq(client->verbsd, loop.cq, 2 * WRITES + round % 2 * 1000));
    join(&team);
    assert_int_equal(shared.completed, 2 * WRITES);
}

static void *post_to_whatever_is_there(void *argument)
{
    struct shared *shared = argument;

    while (!shared->done) {
        verbsd_qp qp = {.id = shared->qp};
        int sent = post_write(shared->client, qp, 1);
        int received = verbsd_post_recv(shared->client->verbsd, qp, &(struct ibv_recv_wr){0}, NULL);

        require(!sent || sent == -ENOMEM || sent == -ESTALE);
        require(!received || received == -ENOMEM || received == -ESTALE);
        if (sent)
            sched_yield();
    }
    return NULL;
}

static void *poll_whatever_is_there(void *argument)
{
    struct shared *shared = argument;
    struct ibv_wc completions[8];

    while (!shared->done) {
        verbsd_cq cq = {shared->cq};
        int armed = verbsd_req_notify_cq(shared->client->verbsd, cq, 0);
        int count = verbsd_poll_cq(shared->client->verbsd, cq, 8, completions);

        require(!armed || armed == -ESTALE);
        require(count >= 0 || count == -ESTALE || count == -EOVERFLOW);
        if (count == -EOVERFLOW)
            shared->overrun_cq = cq.id;
        if (count > 0)
            shared->completed += count;
        else
            sched_yield();
    }
    return NULL;
}

static void *take_events_until_the_channel_goes(void *argument)
{
    struct shared *shared = argument;
    verbsd_cq cq;
    int error;

    do
        error = verbsd_get_cq_event(shared->client->verbsd, shared->channel, -1, &cq, NULL);
    while (!error);
    require(error == -ESTALE);
    return NULL;
}

static void replace_loop(struct shared *shared)
{
    struct verbsd_cq_attr attr = {.channel = shared->channel};
    struct client *client = shared->client;
    struct loop loop;

    require(!verbsd_create_cq(client->verbsd, client->context, 4096, &attr, &loop.cq));
    require(!loop_open(client, DEPTH, &loop));
    shared->cq = loop.cq.id;
    shared->qp = loop.qp.id;
}

static void destroying_is_safe_beside_posting_and_polling(void **state)
{
    static struct shared shared;
    struct client *client = shared.client = *state;
    struct team team = {0};

    expect_ok(verbsd_create_channel(client->verbsd, client->context, &shared.channel));
    replace_loop(&shared);
    start(&team, 2, post_to_whatever_is_there, &shared);
    start(&team, 2, poll_whatever_is_there, &shared);
    start(&team, 2, take_events_until_the_channel_goes, &shared);
    for (int round = 0; round < ROUNDS; round++) {
        unsigned before = shared.completed;

        /* Nothing holds the posters back, so the CQ may overrun and then get no more. */
        while (shared.completed - before < DEPTH && shared.overrun_cq != shared.cq)
            usleep(100);
        if (round % 2)
            require(verbsd_destroy(client->verbsd, shared.qp, 0, NULL) == 1);
        require(verbsd_destroy(client->verbsd, shared.cq, 0, NULL) == 2 - round % 2);
        replace_loop(&shared);
    }
    require(verbsd_destroy(client->verbsd, shared.channel.id, 0, NULL) == 3);
    shared.done = true;
    join(&team);
}

/* Large copies keep both directions of the socket full. */
static void *make_blocking_calls(void *argument)
{
    static _Thread_local char data[BUFFER_SIZE / 4];
    struct client *client = ((struct shared *)argument)->client;

    for (int round = 0; round < ROUNDS / 4; round++) {
        struct loop loop = {0};

        require(!verbsd_write_mr(client->verbsd, client->mr, 0, data, sizeof(data)));
        require(!verbsd_read_mr(client->verbsd, client->mr, 0, data, sizeof(data)));
        require(!loop_open(client, 4096, &loop));
        require(verbsd_destroy(client->verbsd, loop.cq.id, 0, NULL) == 2);
    }
    return NULL;
}

/* Each PD that it gets it hands back to be destroyed, with no tag. */
static void *complete_and_destroy(void *argument)
{
    struct shared *shared = argument;

    for (int count = 0; count < WRITES / 2; count++) {
        struct verbsd *verbsd = shared->client->verbsd;
        int result;
        void *tag;

        require(!verbsd_complete(verbsd, -1, &tag, &result) && result == !tag);
        if (tag)
            require(!verbsd_submit_destroy(verbsd, ((verbsd_pd *)tag)->id, 0, NULL));
    }
    return NULL;
}

static void blocking_calls_and_submits_mix(void **state)
{
    static verbsd_pd pds[WRITES / 2];
    static struct shared shared;
    struct client *client = shared.client = *state;
    struct team team = {0};

    start(&team, 2, complete_and_destroy, &shared);
    start(&team, 4, make_blocking_calls, &shared);
    for (size_t index = 0; index < ARRAY_SIZE(pds); index++)
        require(!verbsd_submit_alloc_pd(client->verbsd, client->context, &pds[index], &pds[index]));
    join(&team);
    /* The context, and the PD and MR that every case has. */
    assert_int_equal(verbsd_destroy(client->verbsd, client->context.id, 0, NULL), 3);
}

/* Works with a cancellation pending, for longer than the library goes without a system call. */
static void *work_while_cancelled(void *argument)
{
    struct shared *shared = argument;
    verbsd_cq cq = {shared->cq};
    verbsd_qp qp = {.id = shared->qp};
    struct ibv_wc completion;

    pthread_cancel(pthread_self());
    for (uint64_t end = monotonic_ns() + 100 * NS_PER_MS; monotonic_ns() < end;) {
        int count;

        require(!post_write(shared->client, qp, 1));
        while (!(count = verbsd_poll_cq(shared->client->verbsd, cq, 1, &completion)))
            require(!verbsd_req_notify_cq(shared->client->verbsd, cq, 0));
        require(count == 1);
    }
    shared->done = true;
    return NULL;
}

/* Callers hold locks around these, as ibv_start_poll() does. Resizing makes a poll sleep. */
static void posting_and_polling_are_no_cancellation_points(void **state)
{
    static struct shared shared;
    struct client *client = shared.client = *state;
    struct loop loop = {0};
    pthread_t thread;

    expect_ok(loop_open(client, DEPTH, &loop));
    shared.cq = loop.cq.id;
    shared.qp = loop.qp.id;
    require(!pthread_create(&thread, NULL, work_while_cancelled, &shared));
    while (pthread_tryjoin_np(thread, NULL) == EBUSY)
        expect_ok(verbsd_resize_cq(client->verbsd, loop.cq, DEPTH));
    assert_true(shared.done);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(posting_polling_and_resizing_lose_nothing),
        client_test(destroying_is_safe_beside_posting_and_polling),
        client_test(blocking_calls_and_submits_mix),
        client_test(posting_and_polling_are_no_cancellation_points),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
