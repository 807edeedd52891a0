/* Room in work queues: see "Room" in ring.h. */
#pragma once

#include "client/lib/object.h"

/* Whether the entry `index` is free. It reads the daemon's cache line only when it must. */
static inline bool room_is_free(struct slot *slot, enum side side, uint32_t index)
{
    struct queue *queue = &slot->object->queues->sides[side];
    const struct ring_header *header = queue->ring.header;
    uint32_t freed;

    if (index - queue->freed < queue->depth)
        return true;
    queue->freed = atomic_load_explicit(&header->retired, memory_order_acquire);
    if (queue_flags(queue) & RING_TAGGED) {
        freed = atomic_load_explicit(&slot->polled[side], memory_order_acquire) +
                atomic_load_explicit(&header->retired_untagged, memory_order_relaxed);
        if ((int32_t)(freed - queue->freed) < 0)
            queue->freed = freed;
    }
    return index - queue->freed < queue->depth;
}

/* Frees the places that a completion holds, as it leaves its CQ. Needs no lock. */
static inline void room_free(struct table *table, const struct ring_completion *completion)
{
    bool receives = completion->tag & RING_TAG_RECEIVES;
    struct slot *slot = completion->tag ? table_slot(table, ring_tag_slot(completion->tag)) : NULL;

    /* An XRC SRQ's completions outlive it, and its slot may be another queue's by now. */
    if (slot && ring_tag(atomic_load_explicit(&slot->id, memory_order_acquire), receives) ==
                    completion->tag)
        atomic_fetch_add_explicit(&slot->polled[receives ? SIDE_RECEIVE : SIDE_SEND],
                                  receives ? 1 : completion->sends_retired, memory_order_release);
}
