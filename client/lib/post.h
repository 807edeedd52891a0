/* What posting sends and posting receives have in common. */
#pragma once

#include "client/lib/object.h"
#include "client/lib/room.h"
#include "client/lib/transport.h"
#include "client/lib/wake.h"

static inline uint32_t post_qp_state(const struct queue *queue)
{
    return atomic_load_explicit(&queue->ring.header->qp_state, memory_order_acquire);
}

static inline void post_copy_sges(void *to, const struct ibv_sge *sges, uint32_t count)
{
    for (uint32_t index = 0; index < count; index++)
        ((struct ring_sge *)to)[index] =
            (struct ring_sge){sges[index].addr, sges[index].length, sges[index].lkey};
}

/* Publishes the next `count` entries, unlocks the slot, and sees that the daemon hears of them. */
static inline void post_commit(struct verbsd *connection, struct slot *slot, enum side side,
                               uint32_t count)
{
    struct queue *queue = &slot->object->queues->sides[side];
    uint64_t id = slot->object->id;
    bool kicked;

    if (!count) {
        spinlock_give(&slot->locks[side]);
        return;
    }
    while (count--)
        ring_publish(&queue->ring, queue->index++);
    kicked = wake_begin(connection, queue->ring.header, id);
    spinlock_give(&slot->locks[side]);
    wait_note_post(connection->wake_page);
    wake_finish(connection, id, kicked);
}

/* Locks a work queue that is there and alive. `lack` says why it may not be there. */
static inline int post_lock(struct verbsd *connection, uint64_t id, enum kind kind, enum side side,
                            const char *lack, struct slot **slot)
{
    const struct queue *queue;
    bool exists;
    int error = transport_check(connection);

    if (error)
        return error;
    *slot = table_lock(&connection->table, id, kind, side);
    if (!*slot)
        return object_fault(connection, id, kind);
    queue = &(*slot)->object->queues->sides[side];
    exists = queue->ring.header;
    if (exists && !(queue_flags(queue) & RING_DEAD))
        return 0;
    spinlock_give(&(*slot)->locks[side]);
    return exists ? object_fault(connection, id, kind) : fail(EINVAL, "%s", lack);
}
