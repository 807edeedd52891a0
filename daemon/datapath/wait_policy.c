#include "daemon/datapath/wait_policy.h"

#include "daemon/datapath/heat.h"

#include <sched.h>

#define LINGER_NS (100 * NS_PER_US)
/* How long the processor counts as shared after a client was seen on it. */
#define CROWDED_NS (500 * NS_PER_US)

static uint32_t own_cpu; /* + 1, as in the wake page */
static uint64_t crowded_until_ns;

void wait_policy_start(void)
{
}

uint64_t wait_policy_linger_ns(void)
{
    own_cpu = sched_getcpu() + 1;
    return round_ns < crowded_until_ns ? 0 : LINGER_NS;
}

void wait_policy_meet(struct lane *lane, bool worked)
{
    if (!lane->page)
        return;
    if (lane->shown_cpu != own_cpu) {
        lane->shown_cpu = own_cpu;
        atomic_store_explicit(&lane->page->daemon_cpu, own_cpu, memory_order_relaxed);
    }
    if (worked && atomic_load_explicit(&lane->page->client_cpu, memory_order_relaxed) == own_cpu)
        crowded_until_ns = round_ns + CROWDED_NS;
}
