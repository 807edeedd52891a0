#include "client/compat/adopt/parking.h"

#include "client/compat/adopt/array.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>

#define SIGSETXID (__SIGRTMIN + 1)

typedef void signal_handler(int signal, siginfo_t *information, void *context);

/* The kernel's struct sigaction: glibc's call refuses this signal. The handler comes first. */
struct action {
    signal_handler *handler;
    uint64_t rest[3];
};

/* In a page of its own, which is never the one being replaced and is blank in a forked child. */
static struct gate {
    atomic_int closed; /* a futex */
    atomic_uint parked;
} * gate;

static signal_handler *glibc_handler;
static struct array summoned; /* of pid_t */

/* The kernel restarts the wait after a stop from outside, so no code runs here during a pause. */
UNINSTRUMENTED static void park(int signal, siginfo_t *information, void *context)
{
    struct gate *own_gate = gate;
    uint64_t all = UINT64_MAX;
    int saved_errno = errno;

    /* Returning restores the mask. glibc's handler ignores what another process sent. */
    system_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, NULL, sizeof(all));
    glibc_handler(signal, information, context);
    own_gate->parked++;
    while (own_gate->closed)
        system_call(SYS_futex, &own_gate->closed, FUTEX_WAIT_PRIVATE, 1, NULL);
    own_gate->parked--;
    errno = saved_errno;
}

int parking_open(void)
{
    struct action action = {0};

    if (!gate) {
        long address = system_allocate(page_size);

        if (address < 0)
            return (int)address;
        system_call(SYS_madvise, address, page_size, MADV_WIPEONFORK);
        gate = (struct gate *)address;
    }
    system_call(SYS_rt_sigaction, SIGSETXID, NULL, &action, sizeof(uint64_t));
    if ((uintptr_t)action.handler <= (uintptr_t)SIG_IGN)
        return -ENOTSUP;
    if (action.handler != park) {
        glibc_handler = action.handler;
        action.handler = park;
        system_call(SYS_rt_sigaction, SIGSETXID, &action, NULL, sizeof(uint64_t));
    }
    summoned.size = 0;
    gate->closed = 1;
    return 0;
}

void parking_close(void)
{
    gate->closed = 0;
    system_call(SYS_futex, &gate->closed, FUTEX_WAKE_PRIVATE, INT_MAX);
}

int parking_summon(pid_t process, pid_t thread)
{
    pid_t *entry = summoned.data;
    long result;

    for (size_t i = 0; i < summoned.size / sizeof(*entry); i++)
        if (entry[i] == thread)
            return 0;
    entry = array_extend(&summoned, sizeof(*entry));
    if (!entry)
        return -ENOMEM;
    *entry = thread;
    result = system_call(SYS_tgkill, process, thread, SIGSETXID);
    return result < 0 && result != -ESRCH ? (int)result : 1;
}

unsigned parking_count(void)
{
    return gate->parked;
}
