#include "client/compat/adopt/filter.h"

#include "client/compat/adopt/system.h"

#include <linux/ptrace.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define STACK_SIZE (64 * 1024)

struct trial {
    long number, argument;
    _Atomic long survived_by, fatal_to; /* process ids: a child may have more filters */
};

/*
 * Lets a copy of the process take the risk. A copy of the calling thread itself would die at once
 * if its thread block were among the shared pages, which are not inherited.
 */
UNINSTRUMENTED static int try_in_copy(void *argument)
{
    const struct trial *trial = argument;
    long number = trial->number, first = trial->argument, copy = system_call(SYS_clone, 0);
    int status = -1;

    if (copy == 0) {
        system_call(SYS_prctl, PR_SET_DUMPABLE, 0);
        system_call(number, first);
        system_call(SYS_exit, 0);
    }
    if (copy > 0)
        system_call(SYS_wait4, copy, &status, __WCLONE, NULL);
    return status != 0;
}

static bool tolerates(struct trial *trial)
{
    long process = system_call(SYS_getpid), stack, child;
    int status = -1;
    uint64_t mask;

    if (system_call(SYS_prctl, PR_GET_SECCOMP) <= 0 || trial->survived_by == process)
        return true;
    if (trial->fatal_to == process || (stack = system_allocate(STACK_SIZE)) < 0)
        return false;

    mask = system_block_signals();
    child = __clone(try_in_copy, (char *)stack + STACK_SIZE,
                    CLONE_VM | CLONE_VFORK | CLONE_UNTRACED, trial);
    if (child > 0) {
        system_call(SYS_wait4, child, &status, __WCLONE, NULL);
        *(status == 0 ? &trial->survived_by : &trial->fatal_to) = process;
    }
    system_restore_signals(mask);
    system_call(SYS_munmap, stack, STACK_SIZE);
    return status == 0;
}

bool filter_tolerates_ptrace(void)
{
    static struct trial trial = {.number = SYS_ptrace, .argument = PTRACE_SEIZE};

    return tolerates(&trial);
}

bool filter_tolerates_userfaultfd(void)
{
    static struct trial trial = {.number = SYS_userfaultfd, .argument = UFFD_USER_MODE_ONLY};

    return tolerates(&trial);
}
