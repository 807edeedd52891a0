#include "daemon/base/scheduler.h"

#define TURNS_PER_ROUND 16
#define POLLS_PER_TURN 16
#define FOUND_WORK_COST (16 * SCHEDULER_STEP_COST)
#define ROUND_COST (4 * SCHEDULER_TURN_COST)
/* Cost does not see page faults, so the clock has a say too, but is not asked for small jobs. */
#define COST_BETWEEN_CLOCK_READS (SCHEDULER_TURN_COST / 4)
#define ROUND_TIME_NS (50 * NS_PER_US)

struct budget {
    uint64_t spent, next_clock_read;
    bool used_up;
};

uint64_t round_ns, linger_ns;
/* Those that may have something in them, next first. */
static struct list shares = LIST_INITIALIZER(shares);

void share_init(struct share *share)
{
    *share = (struct share){0};
    list_init(&share->polled);
    list_init(&share->ready);
}

void share_deinit(struct share *share)
{
    list_remove(&share->link);
}

void share_put_first(struct share *share)
{
    if (!list_is_linked(&share->link))
        return;
    list_remove(&share->link);
    list_prepend(&shares, &share->link);
}

static void enter(struct share *share, struct list *list, struct list *link)
{
    if (list_is_linked(link))
        return;
    list_append(list, link);
    if (!list_is_linked(&share->link))
        list_append(&shares, &share->link);
}

void polled_start(struct polled *polled)
{
    enter(polled->share, &polled->share->polled, &polled->link);
}

void runnable_wake(struct runnable *runnable)
{
    enter(runnable->share, &runnable->share->ready, &runnable->link);
}

static void poll_some(struct list *list, struct budget *budget)
{
    const struct list *last = list->previous;
    struct list *link = NULL;

    for (int i = 0; i < POLLS_PER_TURN && link != last && !list_is_empty(list); i++) {
        struct polled *polled = container_of(link = list_rotate(list), struct polled, link);

        if (polled->poll(polled))
            budget->spent += FOUND_WORK_COST;
    }
}

static bool has_budget(struct budget *budget)
{
    if (budget->spent >= budget->next_clock_read) {
        budget->next_clock_read = budget->spent + COST_BETWEEN_CLOCK_READS;
        budget->used_up = budget->spent >= ROUND_COST || monotonic_ns() >= round_ns + ROUND_TIME_NS;
    }
    return !budget->used_up;
}

static void run_some(struct list *ready, struct budget *budget)
{
    uint64_t turn_end = budget->spent + SCHEDULER_TURN_COST;
    bool goes_on = true;

    while (goes_on && !list_is_empty(ready)) {
        struct runnable *runnable = container_of(list_shift(ready), struct runnable, link);
        bool has_more;

        do {
            budget->spent += SCHEDULER_STEP_COST;
            has_more = runnable->step(runnable, &budget->spent);
            goes_on = has_budget(budget) && budget->spent < turn_end;
        } while (has_more && goes_on);
        if (has_more)
            runnable_wake(runnable);
    }
}

bool scheduler_run_round(void)
{
    struct budget budget = {.next_clock_read = COST_BETWEEN_CLOCK_READS};
    const struct list *last = shares.previous;
    struct list *link = NULL;

    for (int i = 0; i < TURNS_PER_ROUND && link != last && !list_is_empty(&shares); i++) {
        struct share *share = container_of(link = list_rotate(&shares), struct share, link);

        poll_some(&share->polled, &budget);
        run_some(&share->ready, &budget);
        if (list_is_empty(&share->polled) && list_is_empty(&share->ready))
            list_remove(link);
        if (!has_budget(&budget))
            break;
    }
    return budget.spent > 0;
}

bool scheduler_is_empty(void)
{
    return list_is_empty(&shares);
}
