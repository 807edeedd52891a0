#include "daemon/base/timer.h"

#include <stdlib.h>

#define EXPIRIES_PER_CALL 256

static struct timer **heap; /* binary */
static uint32_t running, reserved, capacity;

bool timer_init(struct timer *timer, void (*expire)(struct timer *timer))
{
    if (reserved == capacity) {
        struct timer **larger = reallocarray(heap, 2 * (size_t)capacity + 2, sizeof(void *));

        if (!larger)
            return false;
        heap = larger;
        capacity = 2 * capacity + 1;
    }
    reserved++;
    *timer = (struct timer){.expire = expire};
    return true;
}

void timer_deinit(struct timer *timer)
{
    if (!timer->expire)
        return;
    timer_stop(timer);
    timer->expire = NULL;
    if (--reserved > 0)
        return;
    free(heap);
    heap = NULL;
    capacity = 0;
}

static void place(struct timer *timer, uint32_t position)
{
    heap[position] = timer;
    timer->position = position;
}

/* Puts `timer` into a heap that has a hole at `position`. */
static void sift(struct timer *timer, uint32_t position)
{
    while (position > 1 && heap[position / 2]->deadline_ns > timer->deadline_ns) {
        place(heap[position / 2], position);
        position /= 2;
    }
    for (uint32_t child = 2 * position; child <= running; child = 2 * position) {
        if (child < running && heap[child + 1]->deadline_ns < heap[child]->deadline_ns)
            child++;
        if (heap[child]->deadline_ns >= timer->deadline_ns)
            break;
        place(heap[child], position);
        position = child;
    }
    place(timer, position);
}

void timer_start(struct timer *timer, uint64_t deadline_ns)
{
    timer->deadline_ns = deadline_ns;
    sift(timer, timer_is_running(timer) ? timer->position : ++running);
}

void timer_stop(struct timer *timer)
{
    if (!timer_is_running(timer))
        return;

    struct timer *last = heap[running--];

    if (last != timer)
        sift(last, timer->position);
    timer->position = 0;
}

uint64_t timers_next_deadline(void)
{
    return running > 0 ? heap[1]->deadline_ns : UINT64_MAX;
}

void timers_expire(uint64_t now_ns)
{
    for (unsigned i = 0; i < EXPIRIES_PER_CALL && timers_next_deadline() <= now_ns; i++) {
        struct timer *earliest = heap[1];

        timer_stop(earliest);
        earliest->expire(earliest);
    }
}
