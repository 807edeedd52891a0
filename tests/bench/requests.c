/* Measures of the control path. */
#include "tests/bench/client.h"
#include "tests/bench/measures.h"
#include "tests/bench/samples.h"

#include <err.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#define MAX_DEPTH 1024
#define BYSTANDER_PAUSE_US 500
#define BYSTANDER_SECONDS 120

/* One request a call: it creates a PD, or destroys the one that it made before. */
static void create_or_destroy(struct client *client)
{
    if (!client->pd.id) {
        check(verbsd_alloc_pd(client->verbsd, client->context, &client->pd));
        return;
    }
    check(verbsd_destroy(client->verbsd, client->pd.id, 0, NULL));
    client->pd.id = 0;
}

void measure_requests(uint64_t cpu, uint64_t unused)
{
    struct client client = {0};
    struct samples samples;
    uint64_t since;

    pin_to(cpu);
    client_open(&client);
    samples_begin(&samples, MAX_SAMPLES, SECONDS_PER_MEASURE);
    since = monotonic_ns();
    do
        create_or_destroy(&client);
    while (samples_add(&samples, &since, 1));
    samples_report(&samples);
}

static void complete(struct client *client, uint64_t count)
{
    void *tag;
    int result;

    while (count--) {
        check(verbsd_complete(client->verbsd, -1, &tag, &result));
        check(result);
    }
}

static void create_pds(struct client *client, verbsd_pd *pds, uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        check(verbsd_submit_alloc_pd(client->verbsd, client->context, &pds[i], NULL));
    complete(client, count);
}

void measure_pipelined_requests(uint64_t cpu, uint64_t depth)
{
    static verbsd_pd pds[MAX_DEPTH];
    struct client client;
    struct samples samples;
    uint64_t since;

    depth = MIN(depth, MAX_DEPTH);
    pin_to(cpu);
    client_open(&client);
    samples_begin(&samples, MAX_SAMPLES, SECONDS_PER_MEASURE);
    since = monotonic_ns();
    do {
        create_pds(&client, pds, depth);
        for (uint64_t i = 0; i < depth; i++)
            check(verbsd_submit_destroy(client.verbsd, pds[i].id, 0, NULL));
        complete(&client, depth);
    } while (samples_add(&samples, &since, 2 * depth));
    samples_report(&samples);
}

void measure_cascade(uint64_t objects, uint64_t unused)
{
    static verbsd_pd pds[MAX_DEPTH];
    struct client client;
    uint64_t start;
    int destroyed;

    client_open(&client);
    pause_for_driver();
    start = monotonic_ns();
    for (uint64_t left = objects; left; left -= MIN(left, MAX_DEPTH))
        create_pds(&client, pds, MIN(left, MAX_DEPTH));
    report("create", (double)(monotonic_ns() - start));
    pause_for_driver();
    start = monotonic_ns();
    destroyed = check(verbsd_destroy(client.verbsd, client.context.id, 0, NULL));
    report("cascade", (double)(monotonic_ns() - start));
    if ((uint64_t)destroyed != objects + 1)
        errx(1, "the cascade destroyed %d objects", destroyed);
}

void measure_bystander(uint64_t unused, uint64_t unused_too)
{
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    struct client client = {0};
    struct samples samples;
    uint64_t since;

    client_open(&client);
    samples_begin(&samples, MAX_SAMPLES, BYSTANDER_SECONDS);
    report("ready", 1);
    do {
        usleep(BYSTANDER_PAUSE_US);
        since = monotonic_ns();
        create_or_destroy(&client);
    } while (samples_add(&samples, &since, 1) && poll(&input, 1, 0) == 0);
    samples_report(&samples);
}

/* Without QPs the clients only open the device; with them each also has an armed CQ. */
void hold_crowd(uint64_t clients, uint64_t qps)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    for (uint64_t i = 0; i < clients; i++) {
        struct client client;

        client_open(&client);
        if (!qps)
            continue;
        client_add_queues(&client, 16);
        for (uint64_t made = 0; made < qps / clients; made += 2)
            client_connect_pair(&client, 4);
        check(verbsd_req_notify_cq(client.verbsd, client.cq, 0));
    }
    pause_for_driver();
}
