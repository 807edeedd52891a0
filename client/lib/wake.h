/* Telling the daemon of new work, by the steps in ring.h. */
#pragma once

#include "client/lib/call.h"

/* Not 0, and the handle of nothing. */
#define WAKE_PROBE 1

/* Makes the zeroed start of a buffer the connection's wake page. */
int wake_attach(struct verbsd *connection, uint64_t buffer_id, void *address);

/* Step 2 for a ring that is not watched. False if there was no free slot. */
bool wake_kick(struct verbsd *connection, struct ring_header *header, uint64_t id);
/* Kicks WAKE_PROBE, and gives the slot that holds it until the daemon looks; NULL if none is free.
 */
_Atomic uint64_t *wake_probe(struct verbsd *connection);
void wake_ring_doorbell(struct verbsd *connection);
/* Has the daemon serve a queue, and waits for that. */
void wake_by_request(struct verbsd *connection, uint64_t id);

/* Steps 1 and 2, under the queue's lock. Pass the result to wake_finish() after dropping that. */
static inline bool wake_begin(struct verbsd *connection, struct ring_header *header, uint64_t id)
{
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load_explicit(&header->watched, memory_order_relaxed) ||
           wake_kick(connection, header, id);
}

static inline void wake_finish(struct verbsd *connection, uint64_t id, bool kicked)
{
    if (!atomic_load_explicit(&connection->wake_page->watched, memory_order_relaxed))
        wake_ring_doorbell(connection);
    if (!kicked)
        wake_by_request(connection, id);
}
