/* What polling shares with the rest of a CQ's life. */
#pragma once

#include "client/lib/object.h"

/* As table_lock(), but it waits out a resize, during which completions are in two rings. */
static inline struct slot *cq_lock(struct verbsd *connection, verbsd_cq cq)
{
    for (uint32_t turn = 0;; turn++) {
        struct slot *slot = table_lock(&connection->table, cq.id, KIND_CQ, SIDE_COMPLETIONS);

        if (!slot || !slot->object->queues->cq.resizing)
            return slot;
        spinlock_give(&slot->locks[SIDE_COMPLETIONS]);
        wait_for_thread(turn);
    }
}

static inline void cq_unlock(struct slot *slot)
{
    spinlock_give(&slot->locks[SIDE_COMPLETIONS]);
}

static inline struct queue *cq_queue(const struct object *cq)
{
    return &cq->queues->sides[SIDE_COMPLETIONS];
}
