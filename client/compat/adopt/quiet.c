#include "client/compat/adopt/quiet.h"

#include "client/compat/adopt/system.h"
#include "client/compat/adopt/threads.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <ucontext.h>

#define STACK_SIZE (256 * 1024)
/* How far from pthread_self() the kernel and the C library keep a thread's own data. */
#define THREAD_BLOCK_REACH (16 * 1024)

/* clone() under the name that sanitizers do not take for a fork. */
extern int __clone(int (*function)(void *), void *stack, int flags, void *argument, ...);

/* In a mapping of its own, since any of the program's pages may be the one being replaced. */
static struct workspace {
    char stack[STACK_SIZE];
    ucontext_t caller, worker;
    struct threads threads;
    quiet_job *job;
    void *context;
    int result;
} * workspace;

/* A range that userfaultfd protects while a job runs. */
struct guarded_job {
    struct uffdio_range range;
    int fd;
    quiet_job *job;
    void *context;
    bool ran;
};

static int prepare(quiet_job *job, void *context)
{
    if (!workspace) {
        long address = system_allocate(sizeof(*workspace));

        if (address < 0)
            return (int)address;
        workspace = (struct workspace *)address;
    }
    workspace->job = job;
    workspace->context = context;
    workspace->result = -ECHILD; /* stays if the helper is killed */
    return 0;
}

static void worker_main(void)
{
    workspace->result = workspace->job(workspace->context);
}

/* Avoids swapcontext(), about which AddressSanitizer prints a warning. */
static int run_in_this_thread(void)
{
    volatile bool started = false;

    getcontext(&workspace->worker);
    workspace->worker.uc_stack = (stack_t){.ss_sp = workspace->stack, .ss_size = STACK_SIZE};
    workspace->worker.uc_link = &workspace->caller;
    makecontext(&workspace->worker, worker_main, 0);

    getcontext(&workspace->caller);
    if (!started) {
        started = true;
        setcontext(&workspace->worker);
    }
    return workspace->result;
}

static int helper_main(void *unused)
{
    workspace->result = threads_pause(&workspace->threads);
    if (workspace->result == 0) {
        workspace->result = -ECHILD;
        worker_main();
    }
    threads_resume(&workspace->threads);
    return 0;
}

static int run_in_helper(void)
{
    const uint64_t continue_signal = UINT64_C(1) << (SIGCONT - 1);
    const struct timespec no_wait = {0};
    int helper, result = threads_open(&workspace->threads);

    if (result < 0)
        return result;

    /*
     * With no exit signal, the helper is invisible to the program's SIGCHLD handler and wait(). gdb
     * sees a vfork, for which it stops the other threads itself.
     */
    helper = __clone(helper_main, workspace->stack + STACK_SIZE,
                     CLONE_VM | CLONE_VFORK | CLONE_FILES, NULL);
    if (helper < 0)
        workspace->result = -errno;
    else
        system_call(SYS_wait4, helper, NULL, __WCLONE, NULL);

    if (workspace->threads.signalled)
        system_call(SYS_rt_sigtimedwait, &continue_signal, NULL, &no_wait, sizeof(continue_signal));
    threads_close(&workspace->threads);
    return workspace->result;
}

int quiet_run(quiet_job *job, void *context)
{
    uint64_t mask = system_block_signals();
    int result = prepare(job, context);

    if (result == 0)
        result = threads_caller_is_alone() ? run_in_this_thread() : run_in_helper();
    system_restore_signals(mask);
    return result;
}

/*
 * Asks for faults inside system calls too: the user-mode-only kind, which anyone may have, would
 * make those calls fail with EFAULT. A seccomp filter may kill a process for asking.
 */
static int open_userfaultfd(void)
{
    struct uffdio_api api = {.api = UFFD_API, .features = UFFD_FEATURE_PAGEFAULT_FLAG_WP};
    long fd;

    if (system_call(SYS_prctl, PR_GET_SECCOMP) > 0)
        return -EPERM;
    fd = system_call(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK);
    if (fd >= 0 && system_call(SYS_ioctl, fd, UFFDIO_API, &api) < 0) {
        system_call(SYS_close, fd);
        return -ENOTSUP;
    }
    return (int)fd;
}

/* Nobody reads the faults: writers wait in the kernel until they are woken, and then try again. */
static int run_guarded(void *context)
{
    struct guarded_job *guarded = context;
    struct uffdio_range range = guarded->range;
    struct uffdio_register registration = {.range = range, .mode = UFFDIO_REGISTER_MODE_WP};
    struct uffdio_writeprotect protection = {.range = range, .mode = UFFDIO_WRITEPROTECT_MODE_WP};
    bool ready;
    int result;

    if (system_call(SYS_ioctl, guarded->fd, UFFDIO_REGISTER, &registration) < 0)
        return 0;
    ready = system_call(SYS_ioctl, guarded->fd, UFFDIO_WRITEPROTECT, &protection) == 0 &&
            !threads_may_sleep_on(&workspace->threads, range.start, range.start + range.len);
    result = ready ? guarded->job(guarded->context) : 0;

    if (!ready || result < 0) {
        protection.mode = 0;
        system_call(SYS_ioctl, guarded->fd, UFFDIO_WRITEPROTECT, &protection);
        system_call(SYS_ioctl, guarded->fd, UFFDIO_UNREGISTER, &range);
    }
    /* Closing would not wake them while a spawned child still has a copy of the descriptor. */
    system_call(SYS_ioctl, guarded->fd, UFFDIO_WAKE, &range);
    guarded->ran = ready;
    return result;
}

int quiet_run_on(uint64_t start, uint64_t end, quiet_job *job, void *context)
{
    struct guarded_job guarded = {.range = {start, end - start}, .job = job, .context = context};
    uint64_t self = (uintptr_t)pthread_self(), mask;
    int result = 0;

    /* The kernel writes to our thread block when it schedules us, so we would wait for ourselves.
     */
    if ((start < self + THREAD_BLOCK_REACH && end > self - THREAD_BLOCK_REACH) ||
        threads_caller_is_alone())
        return quiet_run(job, context);

    guarded.fd = open_userfaultfd();
    if (guarded.fd < 0)
        return quiet_run(job, context);

    mask = system_block_signals();
    if (prepare(run_guarded, &guarded) == 0 && threads_open(&workspace->threads) == 0) {
        result = run_in_this_thread();
        threads_close(&workspace->threads);
    }
    system_restore_signals(mask);
    system_call(SYS_close, guarded.fd);
    return guarded.ran ? result : quiet_run(job, context);
}
