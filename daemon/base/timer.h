/*
 * Deadlines of the data path, which are finer than libuv's milliseconds. Room for a timer is
 * reserved when it is made, so starting one cannot fail.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct timer {
    void (*expire)(struct timer *timer);
    uint64_t deadline_ns; /* stays as it is once the timer has stopped */
    uint32_t position;    /* in the heap, counted from 1; 0 while it is stopped */
};

/* False if memory ran out. */
bool timer_init(struct timer *timer, void (*expire)(struct timer *timer));
/* Also for one that is zeroed. */
void timer_deinit(struct timer *timer);

void timer_start(struct timer *timer, uint64_t deadline_ns);
void timer_stop(struct timer *timer);

static inline bool timer_is_running(const struct timer *timer)
{
    return timer->position != 0;
}

/* Calls a bounded number of those that are due. */
void timers_expire(uint64_t now_ns);
/* UINT64_MAX if none is running. */
uint64_t timers_next_deadline(void);
