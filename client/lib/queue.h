/* The client's side of a ring. */
#pragma once

#include "client/lib/call.h"

/* Once its object has a slot, this is guarded by that side's lock. */
struct queue {
    struct ring ring; /* its header is NULL if the object has no such queue */
    uint32_t depth;
    uint32_t index; /* the next entry to post, or to poll */
    uint32_t freed; /* work queues: requests that have given up their place, as last seen */
    uint32_t max_sge;
    struct arena_block *block;
};

/*
 * Before queue_init(): refuses a large queue of a CQ, QP or SRQ that the device would, so that its
 * memory is not faulted in for nothing. `relative` is any object of the context.
 */
int queue_check_depth(struct verbsd *connection, uint64_t relative, enum kind kind,
                      const char *name, uint32_t depth, uint32_t stride);
/* Makes the ring and fills in the message that names it. Call it without the connection's lock. */
int queue_init(struct verbsd *connection, struct queue *queue, uint32_t depth, uint32_t stride,
               Verbsd__Ring *message);

static inline uint32_t queue_flags(const struct queue *queue)
{
    return atomic_load_explicit(&queue->ring.header->flags, memory_order_acquire);
}
