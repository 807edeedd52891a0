#include "client/compat/remap/threads.h"

#include "client/compat/remap/system.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/ptrace.h>
#include <stdatomic.h>
#include <sys/stat.h>

#define TASK_DIRECTORY "/proc/self/task"
#define PAUSE_TIMEOUT_S 10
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

struct tally {
    unsigned running, blocked, paused;
    unsigned signalled; /* of the paused: asleep, presumably in the handler */
    pid_t untraceable;
    bool stopped_outside; /* by job control or a debugger, which may take any time */
};

struct sleep_range {
    uint64_t start, end;
};

/*
 * Where ptrace cannot stop the threads, they wait in a handler of this signal, by which glibc has
 * them all change their user ids, and which it lets no program block.
 */
#define SIGSETXID (__SIGRTMIN + 1)

typedef void signal_handler(int signal, siginfo_t *information, void *context);

/* The kernel's struct sigaction: glibc's call refuses this signal. The handler comes first. */
struct action {
    signal_handler *handler;
    uint64_t rest[3];
};

/* In a page of its own, which is never the one being replaced and is blank in a forked child. */
static struct barrier {
    atomic_int closed; /* a futex */
    atomic_uint waiting;
} * barrier;

static signal_handler *glibc_handler;
static struct array signalled; /* of pid_t */

/* The kernel restarts the wait after a stop from outside, so no code runs here during a pause. */
UNINSTRUMENTED static void wait_in_handler(int signal, siginfo_t *information, void *context)
{
    struct barrier *own_barrier = barrier;
    uint64_t all = UINT64_MAX;
    int saved_errno = errno;

    /* Returning restores the mask. glibc's handler ignores what another process sent. */
    system_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, NULL, sizeof(all));
    glibc_handler(signal, information, context);
    own_barrier->waiting++;
    while (own_barrier->closed)
        system_call(SYS_futex, &own_barrier->closed, FUTEX_WAIT_PRIVATE, 1, NULL);
    own_barrier->waiting--;
    errno = saved_errno;
}

int threads_prepare_signal(void)
{
    struct action action = {0};

    if (!barrier) {
        long address = system_allocate(page_size);

        if (address < 0)
            return (int)address;
        system_call(SYS_madvise, address, page_size, MADV_WIPEONFORK);
        barrier = (struct barrier *)address;
    }
    system_call(SYS_rt_sigaction, SIGSETXID, NULL, &action, sizeof(uint64_t));
    if ((uintptr_t)action.handler <= (uintptr_t)SIG_IGN)
        return -ENOTSUP;
    if (action.handler != wait_in_handler) {
        glibc_handler = action.handler;
        action.handler = wait_in_handler;
        system_call(SYS_rt_sigaction, SIGSETXID, &action, NULL, sizeof(uint64_t));
    }
    signalled.size = 0;
    barrier->closed = 1;
    return 0;
}

void threads_resume(void)
{
    barrier->closed = 0;
    system_call(SYS_futex, &barrier->closed, FUTEX_WAKE_PRIVATE, INT_MAX);
}

/* Once in a pause. Returns 1 if it was sent now, 0, or a negative errno. */
static int send_signal(pid_t process, pid_t thread)
{
    pid_t *entry = signalled.data;
    long result;

    for (size_t i = 0; i < signalled.size / sizeof(*entry); i++)
        if (entry[i] == thread)
            return 0;
    entry = array_extend(&signalled, sizeof(*entry));
    if (!entry)
        return -ENOMEM;
    *entry = thread;
    result = system_call(SYS_tgkill, process, thread, SIGSETXID);
    return result < 0 && result != -ESRCH ? (int)result : 1;
}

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

/* Reads the start of a thread's file as a string. Returns its length or a negative errno. */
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
static int trace_thread(struct threads *threads, pid_t thread, char state, struct tally *tally)
{
    if (system_call(SYS_ptrace, PTRACE_INTERRUPT, thread) == 0) {
        tally->paused += state == 't';
        tally->blocked += state == 'D';
        tally->running += state != 't' && state != 'D';
        return 0;
    }
    tally->running++;
    if (system_call(SYS_ptrace, PTRACE_SEIZE, thread) == 0) {
        system_call(SYS_ptrace, PTRACE_INTERRUPT, thread);
        return 0;
    }
    /* A thread that is just exiting refuses too, but only once. */
    if (threads->untraceable == thread)
        return -EPERM;
    if (tally->untraceable == 0)
        tally->untraceable = thread;
    return 0;
}

static int signal_thread(struct threads *threads, pid_t thread, const char *state,
                         struct tally *tally)
{
    bool runs_handlers = !is_io_worker(state);
    int result = runs_handlers ? send_signal(threads->process, thread) : 0;

    tally->stopped_outside |= *state == 'T' || *state == 't';
    if (result == 0 && *state == 'S') {
        tally->paused++;
        tally->signalled += runs_handlers;
    } else if (result == 0 && *state == 'D') {
        tally->blocked++;
    } else {
        tally->running++;
    }
    return MIN(result, 0);
}

static int pause_thread(struct threads *threads, pid_t thread, const char *stat, void *context)
{
    const char *state = state_in(stat);
    struct tally *tally = context;

    if (*state == 'Z' || *state == 'X') {
        tally->paused++;
        return 0;
    }
    return threads->by_signal ? signal_thread(threads, thread, state, tally)
                              : trace_thread(threads, thread, *state, tally);
}

/* Neither way uses job control, so SIGSTOP and SIGCONT from outside keep their meaning. */
int threads_pause(struct threads *threads, int (*unblock)(void *))
{
    uint64_t waited = 0;

    for (unsigned round = 0; waited < PAUSE_TIMEOUT_S * NS_PER_S; round++) {
        /* Read first: a thread that was in the handler then, and is asleep later, sleeps there. */
        unsigned waiting = threads->by_signal ? barrier->waiting : 0;
        struct tally tally = {0};
        int result = for_each_other(threads, "stat", pause_thread, &tally);

        if (result < 0)
            return result;
        threads->untraceable = tally.untraceable;

        /* Listing can miss a thread when another exits, hence the count. */
        if (tally.running == 0 && tally.signalled <= waiting &&
            tally.paused + tally.blocked + 1 == count_threads(threads->directory, ".")) {
            if (tally.blocked == 0)
                return 0;
            if (unblock)
                unblock(NULL);
        }
        if (round < EAGER_ROUNDS) {
            system_call(SYS_sched_yield);
        } else {
            uint64_t delay = tally.stopped_outside ? STOPPED_SLEEP_NS : ROUND_SLEEP_NS + waited / 8;

            system_sleep(delay);
            waited += tally.stopped_outside ? 0 : delay;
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
