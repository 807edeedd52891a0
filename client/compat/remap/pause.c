#include "client/compat/remap/pause.h"

#include "client/compat/remap/system.h"
#include "client/compat/remap/threads.h"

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

/* In a mapping of its own, since any of the program's pages may be the one being replaced. */
static struct workspace {
    char stack[STACK_SIZE], helper_stack[STACK_SIZE];
    ucontext_t caller, worker;
    struct threads threads;
    pause_job *job;
    void *context;
    int result;
} * workspace;
static pthread_mutex_t workspace_lock = PTHREAD_MUTEX_INITIALIZER;
pause_job *_Atomic pause_unblock;

/* A range that userfaultfd protects while a job runs. */
struct guarded_job {
    struct uffdio_range range;
    int fd;
    pause_job *job;
    void *context;
    bool ran;
};

static int prepare(pause_job *job, void *context)
{
    if (!workspace) {
        long address = system_allocate(sizeof(*workspace));

        if (address < 0)
            return (int)address;
        workspace = (struct workspace *)address;
    }
    workspace->job = job;
    workspace->context = context;
    return 0;
}

static void worker_main(void)
{
    workspace->result = workspace->job(workspace->context);
}

/* Avoids swapcontext(), about which AddressSanitizer prints a warning. */
static int run_on_own_stack(void (*function)(void))
{
    volatile bool started = false;

    getcontext(&workspace->worker);
    workspace->worker.uc_stack = (stack_t){.ss_sp = workspace->stack, .ss_size = STACK_SIZE};
    workspace->worker.uc_link = &workspace->caller;
    makecontext(&workspace->worker, function, 0);

    getcontext(&workspace->caller);
    if (!started) {
        started = true;
        setcontext(&workspace->worker);
    }
    return workspace->result;
}

static int helper_main(void *unused)
{
    int result;

    /* Stopped along with the program's process group, it would keep the threads from stopping. */
    system_call(SYS_setpgid, 0, 0);
    system_call(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL);
    if (system_call(SYS_getppid) != workspace->threads.process)
        return 0;

    result = threads_pause(&workspace->threads, pause_unblock);
    workspace->result = result < 0 ? result : workspace->job(workspace->context);
    return 0;
}

/* With no exit signal, the helper is invisible to the program's SIGCHLD handler and wait(). */
UNINSTRUMENTED static void await_helper(void)
{
    int helper, status = 0;

    workspace->result = -ECHILD; /* stays if the helper is killed */
    helper = __clone(helper_main, workspace->helper_stack + STACK_SIZE,
                     CLONE_VM | CLONE_FILES | CLONE_UNTRACED, NULL);
    if (helper < 0) {
        workspace->result = -errno;
        return;
    }
    /* A stop can reach it before it has left the process group. */
    while (system_call(SYS_wait4, helper, &status, __WCLONE | WUNTRACED, NULL) == helper &&
           WIFSTOPPED(status))
        system_call(SYS_kill, helper, SIGCONT);
}

/* ptrace comes first, since it lets nearly all system calls go on unnoticed. */
static int run_in_helper(void)
{
    static bool untraceable; /* Yama logs each attempt */
    int result = threads_open(&workspace->threads);

    if (result < 0)
        return result;
    result = !untraceable && seccomp_tolerates_ptrace() ? run_on_own_stack(await_helper) : -EPERM;
    untraceable = result == -EPERM;
    if (untraceable && (result = threads_prepare_signal()) == 0) {
        workspace->threads.by_signal = true;
        result = run_on_own_stack(await_helper);
        threads_resume();
    }
    threads_close(&workspace->threads);
    return result;
}

/* Signals are blocked only then, since a thread that waits for its turn must be able to pause. */
static uint64_t take_turn(void)
{
    pthread_mutex_lock(&workspace_lock);
    return system_block_signals();
}

static void end_turn(uint64_t mask)
{
    pthread_mutex_unlock(&workspace_lock);
    system_restore_signals(mask);
}

void pause_forget(void)
{
    pthread_mutex_init(&workspace_lock, NULL);
}

int pause_run(pause_job *job, void *context)
{
    uint64_t mask = take_turn();
    int result = prepare(job, context);

    if (result == 0)
        result = threads_caller_is_alone() ? run_on_own_stack(worker_main) : run_in_helper();
    end_turn(mask);
    return result;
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

int pause_run_on(uint64_t start, uint64_t end, pause_job *job, void *context)
{
    struct guarded_job guarded = {.range = {start, end - start}, .job = job, .context = context};
    uint64_t self = (uintptr_t)pthread_self(), mask;
    int result = 0;

    /*
     * The kernel writes to our thread block when it schedules us, so we would wait for ourselves.
     * A seccomp filter may kill a process for asking for a userfaultfd.
     */
    if ((start < self + THREAD_BLOCK_REACH && end > self - THREAD_BLOCK_REACH) ||
        threads_caller_is_alone() || system_call(SYS_prctl, PR_GET_SECCOMP) > 0)
        return pause_run(job, context);

    /* The user-mode-only kind, which anyone may have, would fail system calls with EFAULT. */
    guarded.fd = system_open_userfaultfd(0, UFFD_FEATURE_PAGEFAULT_FLAG_WP);
    if (guarded.fd < 0)
        return pause_run(job, context);

    mask = take_turn();
    if (prepare(run_guarded, &guarded) == 0 && threads_open(&workspace->threads) == 0) {
        result = run_on_own_stack(worker_main);
        threads_close(&workspace->threads);
    }
    end_turn(mask);
    system_call(SYS_close, guarded.fd);
    return guarded.ran ? result : pause_run(job, context);
}
