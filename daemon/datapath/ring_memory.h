/* Finds, checks and charges the memory of a ring. */
#pragma once

#include "daemon/datapath/queues.h"

/* A ring that lies in the daemon's own memory is cleared in one go, and so is kept small. */
#define MAX_PRIVATE_RING_ENTRIES 65536

/* Maps the `size` bytes at `offset`, which must be aligned as a ring is. */
int ring_memory_map(struct client *client, uint64_t buffer, uint64_t offset, uint64_t size,
                    struct mapping **mapping, void **address, struct error *error);

/*
 * Sets up `depth` entries of at least `stride` bytes where `place` says. `extra` is what else the
 * queue takes in the daemon and the device, to be charged with it.
 */
int ring_memory_attach(struct ring_memory *memory, struct object *owner,
                       const struct ring_place *place, uint32_t depth, uint32_t stride,
                       uint64_t extra, struct error *error);
int ring_memory_allocate(struct ring_memory *memory, struct object *owner, uint32_t depth,
                         uint32_t stride, uint64_t extra, struct error *error);
/* Only charges, for a work queue that has no ring at all. */
int ring_memory_charge(struct ring_memory *memory, struct object *owner, uint64_t bytes,
                       struct error *error);
void ring_memory_detach(struct ring_memory *memory, struct object *owner);

void ring_memory_set_flag(struct ring_memory *memory, enum ring_flag flag);
