/* Shared memory for rings: blocks cut from a few memfds, since the daemon's mappings are scarce. */
#pragma once

#include "util/list.h"

#include <pthread.h>
#include <stdint.h>

struct verbsd;

struct arenas {
    pthread_mutex_t growing; /* held while one is being shared with the daemon */
    struct list all;         /* under the connection's lock, oldest first */
    struct arena *spare;     /* an empty one that is kept */
};

struct arena_block {
    uint64_t buffer_id, offset;
    void *address;

    struct arena *arena;
    size_t size;
    struct arena_block *next_free;
};

void arenas_init(struct arenas *arenas);
/* A forked child has the records but not the mappings. */
void arenas_deinit(struct arenas *arenas, bool inherited);

/* Zeroed and faulted in. It may wait for the daemon, so call it without the connection's lock. */
int arena_allocate(struct verbsd *connection, size_t size, struct arena_block **block);
/* Needs the connection's lock. Takes NULL. */
void arena_release(struct verbsd *connection, struct arena_block *block);
