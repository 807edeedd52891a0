#include "daemon/device/soft/timers.h"

#include <stdlib.h>

bool timers_reserve(struct timers *timers, uint32_t count)
{
    if (count <= timers->capacity)
        return true;

    uint32_t capacity = 2 * count;
    struct timer **heap = reallocarray(timers->heap, (size_t)capacity + 1, sizeof(struct timer *));

    if (!heap)
        return false;
    timers->heap = heap;
    timers->capacity = capacity;
    return true;
}

void timers_release(struct timers *timers)
{
    free(timers->heap);
}

static void place(struct timers *timers, struct timer *timer, uint32_t position)
{
    timers->heap[position] = timer;
    timer->position = position;
}

/* Puts `timer` into a heap that has a hole at `position`. */
static void settle(struct timers *timers, struct timer *timer, uint32_t position)
{
    struct timer **heap = timers->heap;

    while (position > 1 && heap[position / 2]->deadline_ns > timer->deadline_ns) {
        place(timers, heap[position / 2], position);
        position /= 2;
    }
    for (uint32_t child = 2 * position; child <= timers->count; child = 2 * position) {
        if (child < timers->count && heap[child + 1]->deadline_ns < heap[child]->deadline_ns)
            child++;
        if (heap[child]->deadline_ns >= timer->deadline_ns)
            break;
        place(timers, heap[child], position);
        position = child;
    }
    place(timers, timer, position);
}

void timer_start(struct timers *timers, struct timer *timer, uint64_t deadline_ns)
{
    timer_stop(timers, timer);
    timer->deadline_ns = deadline_ns;
    settle(timers, timer, ++timers->count);
}

void timer_stop(struct timers *timers, struct timer *timer)
{
    if (timer->position == 0)
        return;

    struct timer *last = timers->heap[timers->count--];

    if (last != timer)
        settle(timers, last, timer->position);
    timer->position = 0;
}

struct timer *timers_shift(struct timers *timers)
{
    struct timer *earliest = timers->heap[1];

    timer_stop(timers, earliest);
    return earliest;
}
