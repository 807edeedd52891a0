/*
 * Completions. They go straight to the daemon's ring, unless their context is fenced: a worker may
 * still be at its memory, and they would tell the program that it is not.
 */
#pragma once

#include "daemon/device/software/context.h"

/* Timestamps count CLOCK_MONOTONIC's nanoseconds. */
#define SOFT_CLOCK_KHZ 1000000

SOFT_OPERATION(create_cq);
SOFT_OPERATION(resize_cq);
SOFT_OPERATION(destroy_cq);

/* For when later completions promise that bytes have landed, or that none will any more. */
static inline void soft_fence_completions(struct device_context *context)
{
    if (context->copier)
        soft_context_of(context)->fence = context->copier->queue->submitted;
}

/* Fills in the timestamps. False if the CQ has overrun, now or earlier. */
bool soft_cq_add(struct device_cq *cq, struct device_wc *completion);
/* Raises an event about `user` after the completions so far. */
void soft_raise_event_in_order(struct device_context *context, enum ibv_event_type type,
                               void *user);
/* Forgets what is held for the CQ or QP with this `user`, or with NULL for all. */
void soft_drop_held(struct device_context *context, const void *user);
