/*
 * One connection's handles. From the top: 5 bits of kind, 15 that tag the connection, 22 that count
 * the uses of a slot, and 22 of slot. A slot whose count runs out is retired, so no handle recurs.
 */
#pragma once

#include "daemon/base/error.h"
#include "proto/handle.h"

#include <stdbool.h>
#include <stddef.h>

#define HANDLE_MAX_SLOTS (1U << HANDLE_SLOT_BITS)

struct object;

struct handle_slot {
    struct object *object;
    uint32_t generation, next_free;
};

struct handle_table {
    struct handle_slot *slots;
    uint32_t count, capacity;
    uint32_t first_free; /* slot + 1, or 0 */
    uint32_t tag;
};

void handle_table_init(struct handle_table *table, uint64_t client_id);
void handle_table_free(struct handle_table *table);
/* The slots that the table would gain to make one more handle; 0 if it has room. */
uint32_t handle_table_growth(const struct handle_table *table);
int handle_table_grow(struct handle_table *table, struct error *error);
/* The table has room. */
uint64_t handle_table_add(struct handle_table *table, enum kind kind, struct object *object);
void handle_table_remove(struct handle_table *table, uint64_t handle);
/* For a handle that names no object: -ESTALE if it once did, else -EINVAL. */
int handle_table_explain(const struct handle_table *table, uint64_t handle, struct error *error);

static inline struct object *handle_table_at(const struct handle_table *table, uint32_t slot)
{
    return slot < table->count ? table->slots[slot].object : NULL;
}
