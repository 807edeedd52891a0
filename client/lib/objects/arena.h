/* Shared memory. Rings are blocks cut from a few memfds, since the daemon's mappings are scarce. */
#pragma once

#include "client/lib/connection/call.h"

/* Maps a new memfd, sealed at `size`. Gives its descriptor, or an error. */
int shared_memory_create(const char *name, size_t size, void **address);
/* Faults pages in here, so that this process's cgroup pays for them and not the daemon's. */
int shared_memory_populate(void *address, size_t size);

/* A forked child has the records but not the mappings. */
void arenas_deinit(struct verbsd *connection, bool inherited);

/* Makes a zeroed ring, and the message that names it. Call it without the connection's lock. */
int queue_init(struct verbsd *connection, struct queue *queue, uint32_t depth, uint32_t stride,
               Verbsd__Ring *message);
/* Needs the connection's lock. Takes NULL. */
void arena_release(struct verbsd *connection, struct arena_block *block);
