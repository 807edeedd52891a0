/* Deadlines in a binary heap. Room is reserved beforehand, so starting a timer cannot fail. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Stopped when zeroed. */
struct timer {
    uint64_t deadline_ns;
    uint32_t position; /* in the heap, counted from 1 */
};

/* Empty when zeroed. */
struct timers {
    struct timer **heap;
    uint32_t count, capacity;
};

/* Makes room for `count` running timers. False if memory ran out. */
bool timers_reserve(struct timers *timers, uint32_t count);
void timers_release(struct timers *timers);

void timer_start(struct timers *timers, struct timer *timer, uint64_t deadline_ns);
/* Leaves `deadline_ns` as it is. Does nothing to a timer that is stopped. */
void timer_stop(struct timers *timers, struct timer *timer);

static inline uint64_t timers_next_deadline(const struct timers *timers)
{
    return timers->count > 0 ? timers->heap[1]->deadline_ns : UINT64_MAX;
}

/* Stops and returns the earliest timer of a heap that is not empty. */
struct timer *timers_shift(struct timers *timers);
