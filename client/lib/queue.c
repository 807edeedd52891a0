#include "client/lib/queue.h"

int queue_init(struct verbsd *connection, struct queue *queue, uint32_t depth, uint32_t stride,
               Verbsd__Ring *message)
{
    uint32_t entries = ring_entries_for(depth);
    int error = arena_allocate(connection, ring_size(entries, stride), &queue->block);

    if (error)
        return error;
    queue->ring = (struct ring){queue->block->address, entries, stride};
    queue->depth = depth;

    verbsd__ring__init(message);
    message->buffer = queue->block->buffer_id;
    message->offset = queue->block->offset;
    message->entries = entries;
    message->stride = stride;
    return 0;
}
