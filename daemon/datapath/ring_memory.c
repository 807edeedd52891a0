#include "daemon/datapath/ring_memory.h"

#include <inttypes.h>
#include <stdlib.h>

int ring_memory_map(struct client *client, uint64_t buffer, uint64_t offset, uint64_t size,
                    struct mapping **mapping, void **address, struct error *error)
{
    struct extent extent;
    int result = extent_find(client, buffer, offset, size, &extent, error);

    if (result < 0)
        return result;
    if (offset % RING_ALIGNMENT)
        return refuse(error, EINVAL, "ring offset %" PRIu64 " is no multiple of %d", offset,
                      RING_ALIGNMENT);
    result = memory_map(&extent, 1, mapping, address, error);
    if (result == 0)
        extent.buffer->holds_rings = true;
    return result;
}

int ring_memory_charge(struct ring_memory *memory, struct object *owner, uint64_t bytes,
                       struct error *error)
{
    int result = object_charge(owner, RESOURCE_QUEUE_BYTES, bytes, error);

    if (result == 0)
        memory->charge += bytes;
    return result;
}

int ring_memory_attach(struct ring_memory *memory, struct object *owner,
                       const struct ring_place *place, uint32_t depth, uint32_t stride,
                       uint64_t extra, struct error *error)
{
    uint64_t size = ring_size(place->entries, place->stride);
    void *address;
    int result;

    if (!owner->client->queues->page)
        return refuse(error, EINVAL, "attach_wake_page must come before the first ring");
    if (place->entries < MAX(depth, 1) || place->entries > RING_MAX_CQ_DEPTH ||
        (place->entries & (place->entries - 1)))
        return refuse(error, EINVAL,
                      "a ring's entries must be a power of two from %u to %u, not %u",
                      MAX(depth, 1), RING_MAX_CQ_DEPTH, place->entries);
    if (place->stride < stride || place->stride > RING_MAX_STRIDE || place->stride % 16)
        return refuse(error, EINVAL,
                      "the ring's stride must be a multiple of 16 from %u to %d, not %u", stride,
                      RING_MAX_STRIDE, place->stride);
    result = ring_memory_charge(memory, owner, size + extra, error);
    if (result < 0)
        return result;
    result = ring_memory_map(owner->client, place->buffer, place->offset, size, &memory->mapping,
                             &address, error);
    if (result == 0)
        memory->ring = (struct ring){address, place->entries, place->stride};
    return result;
}

int ring_memory_allocate(struct ring_memory *memory, struct object *owner, uint32_t depth,
                         uint32_t stride, uint64_t extra, struct error *error)
{
    uint32_t entries = ring_entries_for(depth);
    int result;

    if (entries > MAX_PRIVATE_RING_ENTRIES)
        return refuse(error, EINVAL, "a CQ without a ring holds at most %d completions, not %u",
                      MAX_PRIVATE_RING_ENTRIES, depth);
    result = ring_memory_charge(memory, owner, ring_size(entries, stride) + extra, error);
    if (result < 0)
        return result;
    memory->ring = (struct ring){calloc(1, ring_size(entries, stride)), entries, stride};
    return memory->ring.header ? 0 : refuse_no_memory(error);
}

void ring_memory_detach(struct ring_memory *memory, struct object *owner)
{
    if (memory->mapping)
        mapping_release(memory->mapping);
    else
        free(memory->ring.header);
    object_refund(owner, RESOURCE_QUEUE_BYTES, memory->charge);
    *memory = (struct ring_memory){0};
}

void ring_memory_set_flag(struct ring_memory *memory, enum ring_flag flag)
{
    /* Release: a client that sees a queue dead or overrun has seen its last completion. */
    if (memory->ring.header)
        atomic_fetch_or_explicit(&memory->ring.header->flags, flag, memory_order_release);
}
