/*
 * Clients for the load and neighbour tests: load MODE [COUNT]. It prints a count of what it has
 * done each time that it reads a line, and ends with its input. harness/load.py is the other side.
 */
#include "tests/load/pair.h"

#include <err.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define SMALL_BUFFER 16384
#define LARGE_BUFFER (1 << 20)
#define CROWD_EXCHANGES 10
#define SOAK_EXCHANGES 200
#define SOAK_PAUSE_US 40000
#define STEADY_PAUSE_MS 2

static bool await_line(void)
{
    char newline;

    return read(STDIN_FILENO, &newline, 1) == 1;
}

static void report(unsigned long count)
{
    dprintf(STDOUT_FILENO, "%lu\n", count);
}

/* For the modes that work all the time. False at the end of the input. */
static bool answer_if_asked(unsigned long count, int timeout_ms)
{
    if (poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, timeout_ms) == 0)
        return true;
    if (!await_line())
        return false;
    report(count);
    return true;
}

static void open_pipe(int ends[2])
{
    if (pipe(ends) < 0)
        err(1, "pipe");
}

static pid_t spawn(void)
{
    pid_t child = fork();

    if (child < 0)
        err(1, "fork");
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

/* Children close their end when they have signalled, so one that failed shows as end of file. */
static void signal_parent(int fd)
{
    if (write(fd, "!", 1) != 1)
        err(1, "write");
    close(fd);
}

static void await_children(const int ends[2], unsigned long count)
{
    char byte;

    close(ends[1]);
    while (count--)
        if (read(ends[0], &byte, 1) != 1)
            errx(1, "a client failed");
    close(ends[0]);
}

static void kill_child(pid_t child)
{
    int status;

    kill(child, SIGKILL);
    if (waitpid(child, &status, 0) < 0 || !WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
        errx(1, "a client failed before it was killed");
}

/* `count` processes connect, and only when all have, move data. Reports while they are there. */
static void crowd(unsigned long count)
{
    int ready[2], go[2], done[2];
    struct pair pair;
    char byte;

    open_pipe(ready);
    open_pipe(go);
    open_pipe(done);
    for (unsigned long i = 0; i < count; i++) {
        if (spawn())
            continue;
        close(go[1]);
        pair_open(&pair, SMALL_BUFFER, true);
        signal_parent(ready[1]);
        if (read(go[0], &byte, 1) != 0)
            err(1, "read");
        for (int j = 0; j < CROWD_EXCHANGES; j++)
            pair_exchange(&pair);
        signal_parent(done[1]);
        pause();
    }
    await_children(ready, count);
    close(go[1]);
    await_children(done, count);
    while (await_line())
        report(count);
}

/* A process with objects of most kinds, which moves data until it is killed. */
static pid_t start_victim(void)
{
    struct pair pair;
    int ready[2];
    pid_t child;

    open_pipe(ready);
    child = spawn();
    if (child) {
        await_children(ready, 1);
        return child;
    }
    pair_open(&pair, SMALL_BUFFER, true);
    pair_furnish(&pair);
    pair_exchange(&pair);
    signal_parent(ready[1]);
    for (;;)
        pair_exchange(&pair);
}

static void churn(unsigned long count)
{
    for (unsigned long cycles = count; await_line(); cycles += count) {
        for (unsigned long i = 0; i < count; i++)
            kill_child(start_victim());
        report(cycles);
    }
}

static void cascade(struct pair *pair)
{
    check(verbsd_destroy(pair->near.verbsd, pair_furnish(pair).id, 0, NULL));
}

/* One pair lasts throughout. For `count` steps a line, others come and go beside it. */
static void soak(unsigned long count)
{
    struct pair lasting, passing;
    unsigned long exchanges = 0;

    pair_open(&lasting, LARGE_BUFFER, false);
    while (await_line()) {
        for (unsigned long step = 0; step < count; step++) {
            pid_t victim = start_victim();

            pair_open(&passing, LARGE_BUFFER, false);
            for (int i = 0; i < SOAK_EXCHANGES; i++, exchanges++)
                pair_exchange(i % 4 ? &lasting : &passing);
            kill_child(victim);
            cascade(&lasting);
            pair_close(&passing);
            usleep(SOAK_PAUSE_US);
        }
        report(exchanges);
    }
    pair_close(&lasting);
}

/* The good neighbour. Each step needs the data path and requests, but no descriptor or mapping. */
static void steady(unsigned long unused)
{
    struct pair pair;

    pair_open(&pair, LARGE_BUFFER, false);
    for (unsigned long steps = 0; answer_if_asked(steps, STEADY_PAUSE_MS); steps++) {
        pair_exchange(&pair);
        cascade(&pair);
    }
    pair_close(&pair);
}

/* Keeps its send queue full of writes of `length` bytes. */
static void saturate(unsigned long length)
{
    unsigned long posted = 0, completed = 0;
    struct ibv_wc completions[PAIR_QUEUE_DEPTH];
    struct pair pair;

    pair_open(&pair, LARGE_BUFFER, true);
    pair_stretch(&pair, length / LARGE_BUFFER + !!(length % LARGE_BUFFER));
    do {
        int count;

        for (; posted - completed < PAIR_QUEUE_DEPTH; posted++)
            pair_post(&pair, IBV_WR_RDMA_WRITE, 0, length);
        count =
            check(verbsd_poll_cq(pair.near.verbsd, pair.near.cq, PAIR_QUEUE_DEPTH, completions));
        for (int i = 0; i < count; i++, completed++)
            if (completions[i].status != IBV_WC_SUCCESS)
                errx(1, "a write failed with status %d", completions[i].status);
    } while (answer_if_asked(completed, length >= LARGE_BUFFER ? STEADY_PAUSE_MS : 0));
    pair_close(&pair);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(unsigned long count);
    } modes[] = {
        {"crowd", crowd},   {"churn", churn},       {"soak", soak},
        {"steady", steady}, {"saturate", saturate},
    };

    for (size_t i = 0; argc > 1 && i < sizeof(modes) / sizeof(*modes); i++) {
        if (strcmp(argv[1], modes[i].name) == 0) {
            modes[i].run(argc > 2 ? strtoul(argv[2], NULL, 0) : 0);
            return 0;
        }
    }
    errx(2, "usage: load crowd|churn|soak|steady|saturate [COUNT]");
}
