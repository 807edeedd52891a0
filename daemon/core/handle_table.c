#include "daemon/core/handle_table.h"

#include "proto/names.h"
#include "util/macros.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#define GENERATION_BITS 22
#define GENERATION_LIMIT (1U << GENERATION_BITS)
#define TAG_SHIFT (HANDLE_SLOT_BITS + GENERATION_BITS)
#define TAG_MASK ((1U << (HANDLE_KIND_SHIFT - TAG_SHIFT)) - 1)
#define FIRST_CAPACITY 16

void handle_table_init(struct handle_table *table, uint64_t client_id)
{
    /* The process id makes handles from before a restart look foreign too. */
    *table = (struct handle_table){.tag = (client_id + (uint64_t)getpid() * 7919) & TAG_MASK};
}

void handle_table_free(struct handle_table *table)
{
    free(table->slots);
}

uint32_t handle_table_growth(const struct handle_table *table)
{
    if (table->first_free || table->count < table->capacity)
        return 0;
    return MAX(table->capacity, FIRST_CAPACITY);
}

int handle_table_grow(struct handle_table *table, struct error *error)
{
    uint32_t capacity = table->capacity + handle_table_growth(table);
    struct handle_slot *slots;

    if (capacity > HANDLE_MAX_SLOTS)
        return refuse(error, ENOSPC, "a connection can hold at most %u objects", HANDLE_MAX_SLOTS);
    slots = realloc(table->slots, capacity * sizeof(*slots));
    if (!slots)
        return refuse_no_memory(error);
    table->slots = slots;
    table->capacity = capacity;
    return 0;
}

uint64_t handle_table_add(struct handle_table *table, enum kind kind, struct object *object)
{
    uint32_t slot;

    if (table->first_free) {
        slot = table->first_free - 1;
        table->first_free = table->slots[slot].next_free;
    } else {
        slot = table->count++;
        table->slots[slot].generation = 0;
    }
    table->slots[slot].object = object;
    return (uint64_t)kind << HANDLE_KIND_SHIFT | (uint64_t)table->tag << TAG_SHIFT |
           (uint64_t)table->slots[slot].generation << HANDLE_SLOT_BITS | slot;
}

void handle_table_remove(struct handle_table *table, uint64_t handle)
{
    struct handle_slot *slot = &table->slots[handle_slot(handle)];

    slot->object = NULL;
    if (++slot->generation == GENERATION_LIMIT)
        return;
    slot->next_free = table->first_free;
    table->first_free = handle_slot(handle) + 1;
}

int handle_table_explain(const struct handle_table *table, uint64_t handle, struct error *error)
{
    uint32_t slot = handle_slot(handle), kind = handle_kind(handle);
    uint32_t generation = (handle >> HANDLE_SLOT_BITS) & (GENERATION_LIMIT - 1);

    if (kind != KIND_NONE && kind < KIND_COUNT) {
        if (((handle >> TAG_SHIFT) & TAG_MASK) != table->tag)
            return refuse(error, EINVAL, "handle %#" PRIx64 " belongs to another connection",
                          handle);
        if (slot < table->count && generation < table->slots[slot].generation)
            return refuse(error, ESTALE, "%s %#" PRIx64 " was destroyed", kind_label(kind), handle);
    }
    return refuse(error, EINVAL, "handle %#" PRIx64 " is unknown", handle);
}
