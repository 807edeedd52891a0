#include "client/compat/remap/system.h"

#include <linux/ptrace.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define MAX_STACK_SIZE (UINT64_C(1) << 30)
#define TRIAL_STACK_SIZE (64 * 1024)

struct trial {
    long number, argument;
    _Atomic long survived_by, fatal_to; /* process ids: a child may have more filters */
};

uint64_t page_size;
static uint64_t stack_bottom, stack_top, heap_start;

/* The kernel keeps other mappings out of the range that the stack may grow into. */
__attribute__((constructor(101))) static void learn_layout(void)
{
    struct rlimit limit = {0};

    page_size = getauxval(AT_PAGESZ);
    getrlimit(RLIMIT_STACK, &limit);
    stack_top = align_up(getauxval(AT_RANDOM), page_size);
    stack_bottom = stack_top - MIN(limit.rlim_cur, MAX_STACK_SIZE);
    heap_start = system_call(SYS_brk, 0);
}

bool system_in_main_stack(uint64_t address)
{
    return address >= stack_bottom && address < stack_top;
}

bool system_in_heap(uint64_t address)
{
    return address >= heap_start && address < (uint64_t)system_call(SYS_brk, 0);
}

bool system_is_file(int fd, uint64_t device, uint64_t inode)
{
    struct stat status = {0};

    return system_call(SYS_fstat, fd, &status) == 0 && status.st_dev == device &&
           status.st_ino == inode;
}

int system_open_userfaultfd(int flags, uint64_t features)
{
    struct uffdio_api api = {.api = UFFD_API, .features = features};
    long fd =
        system_avoid_standard_streams(system_call(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | flags));

    if (fd >= 0 && system_call(SYS_ioctl, fd, UFFDIO_API, &api) < 0) {
        system_call(SYS_close, fd);
        return -ENOTSUP;
    }
    return (int)fd;
}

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
    if (trial->fatal_to == process || (stack = system_allocate(TRIAL_STACK_SIZE)) < 0)
        return false;

    mask = system_block_signals();
    child = __clone(try_in_copy, (char *)stack + TRIAL_STACK_SIZE,
                    CLONE_VM | CLONE_VFORK | CLONE_UNTRACED, trial);
    if (child > 0) {
        system_call(SYS_wait4, child, &status, __WCLONE, NULL);
        *(status == 0 ? &trial->survived_by : &trial->fatal_to) = process;
    }
    system_restore_signals(mask);
    system_call(SYS_munmap, stack, TRIAL_STACK_SIZE);
    return status == 0;
}

bool seccomp_tolerates_ptrace(void)
{
    static struct trial trial = {.number = SYS_ptrace, .argument = PTRACE_SEIZE};

    return tolerates(&trial);
}

bool seccomp_tolerates_userfaultfd(void)
{
    static struct trial trial = {.number = SYS_userfaultfd, .argument = UFFD_USER_MODE_ONLY};

    return tolerates(&trial);
}
