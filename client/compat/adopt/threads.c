#include "client/compat/adopt/threads.h"

#include "client/compat/adopt/parking.h"
#include "client/compat/adopt/system.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <linux/ptrace.h>
#include <sys/stat.h>

#define TASK_DIRECTORY "/proc/self/task"
#define PAUSE_TIMEOUT_NS (10 * NS_PER_S)
#define EAGER_ROUNDS 4 /* that yield between looks; later ones sleep */
#define ROUND_SLEEP_NS (50 * NS_PER_US)
#define STOPPED_SLEEP_NS (2 * NS_PER_MS)
#define PF_IO_WORKER 0x10 /* among a thread's flags: io_uring's, which runs no handler */

#ifndef SYS_futex_waitv
#define SYS_futex_waitv 449
#endif
#ifndef SYS_futex_wait
#define SYS_futex_wait 455
#endif

struct census {
    unsigned running, blocked, paused;
    unsigned signalled; /* of the paused: asleep, presumably in the handler */
    pid_t untraceable;
    bool stopped_outside; /* by job control or a debugger, which may take any time */
};

struct sleep_range {
    uint64_t start, end;
};

/* A task directory has a link for each thread, and the usual two. */
static long count_threads(int directory, const char *path)
{
    struct stat status = {0};
    long result = system_call(SYS_newfstatat, directory, path, &status, 0);

    return result < 0 ? result : (long)status.st_nlink - 2;
}

bool threads_caller_is_alone(void)
{
    return count_threads(AT_FDCWD, TASK_DIRECTORY) == 1;
}

/* Takes a decimal or 0x number, and the character after it. */
static uint64_t take_number(const char **text)
{
    const char *next = *text;
    unsigned base = next[0] == '0' && next[1] == 'x' ? 16 : 10;
    uint64_t value = 0;

    for (next += base == 16 ? 2 : 0;; next++) {
        if (*next >= '0' && *next <= '9')
            value = value * base + (*next - '0');
        else if (base == 16 && *next >= 'a' && *next <= 'f')
            value = value * base + (*next - 'a' + 10);
        else
            break;
    }
    *text = *next ? next + 1 : next;
    return value;
}

/* A /proc from another PID namespace has other numbers for our threads. */
static bool proc_is_ours(void)
{
    char link[16] = {0};
    const char *digits = link;

    system_call(SYS_readlinkat, AT_FDCWD, "/proc/self", link, sizeof(link) - 1);
    return (long)take_number(&digits) == system_call(SYS_getpid);
}

int threads_open(struct threads *threads)
{
    if (!proc_is_ours())
        return -ENOENT;
    *threads = (struct threads){
        .process = system_call(SYS_getpid),
        .caller = system_call(SYS_gettid),
        .directory = system_call(SYS_openat, AT_FDCWD, TASK_DIRECTORY, O_DIRECTORY | O_CLOEXEC),
    };
    return MIN(threads->directory, 0);
}

void threads_close(struct threads *threads)
{
    system_call(SYS_close, threads->directory);
}

/* Reads the start of one of a thread's files as a string. Returns its length or a negative errno.
 */
static long read_thread_file(int directory, const char *thread, const char *file, char *text,
                             size_t size)
{
    char path[32], *end = path;
    long fd, length;

    while (*thread)
        *end++ = *thread++;
    *end++ = '/';
    while ((*end++ = *file++))
        continue;

    fd = system_call(SYS_openat, directory, path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return fd;
    length = system_call(SYS_read, fd, text, size - 1);
    system_call(SYS_close, fd);
    text[MAX(length, 0)] = '\0';
    return length;
}

typedef int thread_visitor(struct threads *threads, pid_t thread, const char *text, void *context);

/* Gives `visit` the start of `file` for each other thread, until it returns other than 0. */
static int for_each_other(struct threads *threads, const char *file, thread_visitor *visit,
                          void *context)
{
    _Alignas(struct dirent64) char entries[2048] = {0};
    long size;

    system_call(SYS_lseek, threads->directory, 0, SEEK_SET);
    while ((size = system_call(SYS_getdents64, threads->directory, entries, sizeof(entries))) > 0) {
        for (long at = 0; at < size; at += ((struct dirent64 *)&entries[at])->d_reclen) {
            const char *name = &entries[at + offsetof(struct dirent64, d_name)], *digits = name;
            pid_t thread = take_number(&digits);
            char text[96] = {0};
            long result;

            if (thread == 0 || thread == threads->caller)
                continue;
            result = read_thread_file(threads->directory, name, file, text, sizeof(text));
            if (result == -ENOENT || result == -ESRCH)
                continue;
            if (result >= 0)
                result = visit(threads, thread, text, context);
            if (result != 0)
                return (int)result;
        }
    }
    return (int)size;
}

/* The state follows the thread's name, which may itself contain parentheses. */
static const char *state_in(const char *stat)
{
    const char *state = "?";

    for (; stat[0] && stat[1]; stat++)
        if (stat[0] == ')')
            state = &stat[2];
    return state;
}

/* The flags are the sixth field after the state. */
static bool is_io_worker(const char *fields)
{
    for (unsigned spaces = 0; *fields && spaces < 6; fields++)
        spaces += *fields == ' ';
    return take_number(&fields) & PF_IO_WORKER;
}

/*
 * The helper never waits for a thread that it traces. So a signal that one was about to take stays
 * with it, and is delivered when the helper exits.
 */
static int trace_thread(struct threads *threads, pid_t thread, char state, struct census *census)
{
    if (system_call(SYS_ptrace, PTRACE_INTERRUPT, thread) == 0) {
        census->paused += state == 't';
        census->blocked += state == 'D';
        census->running += state != 't' && state != 'D';
        return 0;
    }
    census->running++;
    if (system_call(SYS_ptrace, PTRACE_SEIZE, thread) == 0) {
        system_call(SYS_ptrace, PTRACE_INTERRUPT, thread);
        return 0;
    }
    /* A thread that is just exiting refuses too, but only once. */
    if (threads->untraceable == thread)
        return -EPERM;
    if (census->untraceable == 0)
        census->untraceable = thread;
    return 0;
}

static int signal_thread(struct threads *threads, pid_t thread, const char *state,
                         struct census *census)
{
    bool runs_handlers = !is_io_worker(state);
    int result = runs_handlers ? parking_summon(threads->process, thread) : 0;

    census->stopped_outside |= *state == 'T' || *state == 't';
    if (result == 0 && *state == 'S') {
        census->paused++;
        census->signalled += runs_handlers;
    } else if (result == 0 && *state == 'D') {
        census->blocked++;
    } else {
        census->running++;
    }
    return MIN(result, 0);
}

static int pause_thread(struct threads *threads, pid_t thread, const char *stat, void *context)
{
    const char *state = state_in(stat);
    struct census *census = context;

    if (*state == 'Z' || *state == 'X') {
        census->paused++;
        return 0;
    }
    return threads->by_signal ? signal_thread(threads, thread, state, census)
                              : trace_thread(threads, thread, *state, census);
}

/* Neither way uses job control, so SIGSTOP and SIGCONT from outside keep their meaning. */
int threads_pause(struct threads *threads, void (*unblock)(void))
{
    uint64_t waited = 0;

    for (unsigned round = 0; waited < PAUSE_TIMEOUT_NS; round++) {
        /* Read first: a thread that was in the handler then, and is asleep later, sleeps there. */
        unsigned parked = threads->by_signal ? parking_count() : 0;
        struct census census = {0};
        int result = for_each_other(threads, "stat", pause_thread, &census);

        if (result < 0)
            return result;
        threads->untraceable = census.untraceable;

        /* Listing can miss a thread when another exits, hence the count. */
        if (census.running == 0 && census.signalled <= parked &&
            census.paused + census.blocked + 1 == count_threads(threads->directory, ".")) {
            if (census.blocked == 0)
                return 0;
            unblock();
        }
        if (round < EAGER_ROUNDS) {
            system_call(SYS_sched_yield);
        } else {
            uint64_t delay =
                census.stopped_outside ? STOPPED_SLEEP_NS : ROUND_SLEEP_NS + waited / 8;

            system_sleep(delay);
            waited += census.stopped_outside ? 0 : delay;
        }
    }
    return -EBUSY;
}

static int check_sleeper(struct threads *threads, pid_t thread, const char *call, void *context)
{
    const struct sleep_range *range = context;
    uint64_t number = take_number(&call);
    uint64_t address = take_number(&call);
    uint64_t operation = take_number(&call);

    /* A restarted call still shows its first arguments. */
    if (number == SYS_futex || number == SYS_restart_syscall)
        return address >= range->start && address < range->end && !(operation & FUTEX_PRIVATE_FLAG);
    return number == SYS_futex_waitv || number == SYS_futex_wait;
}

bool threads_may_sleep_on(struct threads *threads, uint64_t start, uint64_t end)
{
    struct sleep_range range = {start, end};

    return for_each_other(threads, "syscall", check_sleeper, &range) != 0;
}
