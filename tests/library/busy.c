/*
 * Usage: busy DAEMON-PID. To be traced: each stretch whose system calls are counted lies between
 * two calls of getppid().
 */
#include "tests/library/fixture.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#define OPERATIONS 4000

static void mark(void)
{
    getppid();
}

/* To a client, a stopped daemon is one that is awake and busy, however slow tracing makes things.
 */
static void post_and_poll(struct client *client, pid_t daemon_pid)
{
    struct ibv_wc completion;
    struct loop loop = {0};

    require(!loop_open(client, OPERATIONS, &loop));
    kill(daemon_pid, SIGSTOP);
    wait_until_stopped(daemon_pid);
    mark();
    for (int index = 1; index <= OPERATIONS; index++)
        require(!post_write(client, loop.qp, index));
    mark();
    kill(daemon_pid, SIGCONT);
    while (*(volatile uint64_t *)client->buffer.addr != OPERATIONS)
        usleep(1000);
    round_trip(client);
    mark();
    for (uint64_t index = 1; index <= OPERATIONS; index++)
        require(verbsd_poll_cq(client->verbsd, loop.cq, 1, &completion) == 1 &&
                completion.wr_id == index && !completion.status);
    mark();
}

static void make_requests(struct client *client)
{
    static verbsd_pd pds[OPERATIONS];
    int result;
    void *tag;

    mark();
    for (int index = 0; index < 100; index++)
        require(!verbsd_alloc_pd(client->verbsd, client->context, &pds[index]));
    mark();
    mark();
    for (int index = 0; index < OPERATIONS; index++)
        require(!verbsd_submit_alloc_pd(client->verbsd, client->context, &pds[index], NULL));
    for (int index = 0; index < OPERATIONS; index++)
        require(!verbsd_complete(client->verbsd, -1, &tag, &result) && !result);
    mark();
}

int main(int argc, char **argv)
{
    pid_t daemon_pid = argc == 2 ? (pid_t)strtol(argv[1], NULL, 10) : 0;
    struct client client;

    require(daemon_pid > 1);
    client_open(&client);
    post_and_poll(&client, daemon_pid);
    make_requests(&client);
    client_close(&client);
    return 0;
}
