#include "daemon/device/soft/progress.h"

#include "daemon/device/soft/ready.h"
#include "daemon/device/soft/send.h"

/* In the unit of SOFT_STEP_COST: a turn is one slice, or about 170 small requests. */
#define TURN_COST COPY_MAX_BYTES
#define CALL_COST (4 * TURN_COST)

/* Cost does not see page faults, so the clock has a say too, but is not asked for small jobs. */
#define COST_BETWEEN_CLOCK_READS (TURN_COST / 4)
#define CALL_TIME_NS (50 * NS_PER_US)

#define WAKE_UPS_PER_CALL 256
#define WAKE_UPS_PER_SRQ 8

struct budget {
    uint64_t spent, next_clock_read, end_ns;
    bool used_up;
};

static bool has_budget(struct budget *budget)
{
    if (budget->spent >= budget->next_clock_read) {
        budget->next_clock_read = budget->spent + COST_BETWEEN_CLOCK_READS;
        budget->used_up = budget->spent >= CALL_COST || monotonic_ns() >= budget->end_ns;
    }
    return !budget->used_up;
}

static void run_turn(struct soft_device *device, struct budget *budget)
{
    struct soft_owner *owner = list_first(&device->ready_owners, struct soft_owner, ready_link);
    uint64_t turn_end = budget->spent + TURN_COST;
    bool goes_on = true;

    while (goes_on && !list_is_empty(&owner->ready_qps)) {
        struct soft_qp *qp =
            container_of(list_shift(&owner->ready_qps), struct soft_qp, ready_link);
        bool has_more;

        do {
            has_more = soft_step(qp, &budget->spent);
            goes_on = has_budget(budget) && budget->spent < turn_end;
        } while (has_more && goes_on);
        if (has_more)
            soft_make_ready(qp);
    }
    list_remove(&owner->ready_link);
    if (!list_is_empty(&owner->ready_qps))
        list_append(&device->ready_owners, &owner->ready_link);
}

static void wake_expired(struct soft_device *device)
{
    struct timers *timers = &device->timers;

    for (unsigned i = 0; i < WAKE_UPS_PER_CALL && timers_next_deadline(timers) <= device->now_ns;
         i++)
        soft_make_ready(container_of(timers_shift(timers), struct soft_qp, give_up));
}

/* An SRQ wakes a few senders per call until one finds it empty, so one receive wakes no crowd. */
static void wake_srq_waiters(struct soft_device *device)
{
    struct list *stocked = &device->stocked_srqs;

    if (list_is_empty(stocked))
        return;

    soft_wake_srq_waiters(container_of(list_rotate(stocked), struct soft_srq, stocked_link),
                          WAKE_UPS_PER_SRQ);
}

enum device_progress soft_progress(struct device *device, uint64_t now_ns, uint64_t *deadline_ns)
{
    struct soft_device *soft = container_of(device, struct soft_device, base);
    struct budget budget = {.next_clock_read = COST_BETWEEN_CLOCK_READS,
                            .end_ns = now_ns + CALL_TIME_NS};

    soft->now_ns = now_ns;
    wake_expired(soft);
    wake_srq_waiters(soft);
    while (!list_is_empty(&soft->ready_owners) && !budget.used_up)
        run_turn(soft, &budget);

    *deadline_ns = timers_next_deadline(&soft->timers);
    if (fifo_pool_trim(&soft->pool) || !list_is_empty(&soft->ready_owners) ||
        !list_is_empty(&soft->stocked_srqs) || *deadline_ns <= now_ns)
        return DEVICE_BUSY;
    return budget.spent > 0 ? DEVICE_WORKED : DEVICE_IDLE;
}
