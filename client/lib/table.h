/*
 * From handles to objects. A slot stays in place until the connection is freed, so the data path
 * finds and locks it with no other lock. Changes need the connection's lock.
 */
#pragma once

#include "client/lib/spinlock.h"
#include "proto/handle.h"

#define TABLE_CHUNK_BITS 9
#define TABLE_CHUNK_SLOTS (1U << TABLE_CHUNK_BITS)
#define TABLE_CHUNKS (1U << (HANDLE_SLOT_BITS - TABLE_CHUNK_BITS))

/* An object's queues. */
enum side {
    SIDE_SEND,
    SIDE_RECEIVE,
    SIDE_COUNT,
    SIDE_COMPLETIONS = SIDE_SEND,
};

struct object;

struct slot {
    /* Set last and cleared first. Once it is 0 and both locks were free, `object` is unused. */
    _Alignas(64) _Atomic uint64_t id;
    struct object *object;
    _Atomic uint32_t type; /* of a QP or a window */
    struct spinlock locks[SIDE_COUNT];
    /* Requests whose tagged completions have left their CQs. Here, since polls lock no QP. */
    _Atomic uint32_t polled[SIDE_COUNT];
    /* Objects that the daemon destroyed unasked, and whose slot it then gave to another. */
    struct object *displaced;
    uint64_t oldest_serial, newest_serial;
};

struct table {
    _Atomic(struct slot *) chunks[TABLE_CHUNKS];
};

static inline struct slot *table_slot(struct table *table, uint64_t id)
{
    uint32_t index = handle_slot(id);
    struct slot *chunk =
        atomic_load_explicit(&table->chunks[index >> TABLE_CHUNK_BITS], memory_order_acquire);

    return chunk ? &chunk[index % TABLE_CHUNK_SLOTS] : NULL;
}

static inline bool slot_holds(struct slot *slot, uint64_t id)
{
    return atomic_load_explicit(&slot->id, memory_order_acquire) == id;
}

/* The slot of a live object of this kind, or NULL. Unlocked, that may change at once. */
static inline struct slot *table_peek(struct table *table, uint64_t id, enum kind kind)
{
    struct slot *slot = table_slot(table, id);

    return handle_kind(id) == kind && slot && slot_holds(slot, id) ? slot : NULL;
}

/* The same with one side locked, which keeps the object alive. */
static inline struct slot *table_lock(struct table *table, uint64_t id, enum kind kind,
                                      enum side side)
{
    struct slot *slot = table_slot(table, id);

    if (handle_kind(id) != kind || !slot)
        return NULL;
    spinlock_take(&slot->locks[side]);
    if (slot_holds(slot, id))
        return slot;
    spinlock_give(&slot->locks[side]);
    return NULL;
}

/* False if memory ran out. */
bool table_insert(struct table *table, struct object *object);
/* Returns once no post or poll is using the object. */
void table_remove(struct table *table, struct object *object);
/* Finds displaced objects too. */
struct object *table_find(struct table *table, uint64_t id);
/* Whether this connection could once have had the handle. */
bool table_remembers(struct table *table, uint64_t id);
/* Calls `visit` for each object, and leaves their slots as they are. */
void table_visit(struct table *table, void (*visit)(void *context, struct object *), void *context);
void table_deinit(struct table *table);
