#include "client/lib/queue.h"

#include "client/lib/object.h"

/* Faulting in this much takes far longer than asking the daemon. */
#define COSTLY_RING_SIZE (4U << 20)

int queue_check_depth(struct verbsd *connection, uint64_t relative, enum kind kind,
                      const char *name, uint32_t depth, uint32_t stride)
{
    struct ibv_device_attr device;
    verbsd_context context = {0};
    struct object *object;
    int limit, error;

    if (ring_size(ring_entries_for(depth), stride) < COSTLY_RING_SIZE)
        return 0;
    error = object_lock(connection, relative, KIND_NONE, &object);
    if (error)
        return error;
    context.id = object->context_id;
    connection_unlock(connection);
    error = verbsd_query_device(connection, context, &device);
    if (error)
        return error;
    limit = kind == KIND_CQ    ? device.max_cqe
            : kind == KIND_SRQ ? device.max_srq_wr
                               : device.max_qp_wr;
    if (depth > (uint32_t)limit)
        return fail(EINVAL, "%s is %u; the device's limit is %d", name, depth, limit);
    return 0;
}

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
