/*
 * A queue of records of varying size, in small chunks that all queues borrow from one pool. An
 * empty queue holds no memory whatever its depth, a busy one allocates nothing, and records never
 * move.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Records are at most this long, and a multiple of 8 bytes. */
#define FIFO_CHUNK_BYTES 2016

struct fifo_chunk {
    struct fifo_chunk *next;
    size_t used;
    char bytes[FIFO_CHUNK_BYTES];
};

/* Both are empty when zeroed. */
struct fifo_pool {
    struct fifo_chunk *spare;
    size_t count;
};

struct fifo {
    struct fifo_chunk *head, *tail;
    uint32_t offset; /* of the first record, in `head` */
    uint32_t count, chunk_count;
};

bool fifo_grow(struct fifo *fifo, struct fifo_pool *pool);
/* Takes constant time: the pool frees what it has too much of in fifo_pool_trim(). */
void fifo_clear(struct fifo *fifo, struct fifo_pool *pool);

/* Frees a few surplus chunks, and says whether more remain. */
bool fifo_pool_trim(struct fifo_pool *pool);
void fifo_pool_release(struct fifo_pool *pool);

/* Room for a new last record, or NULL if memory ran out. */
static inline void *fifo_push(struct fifo *fifo, struct fifo_pool *pool, size_t size)
{
    if ((!fifo->tail || fifo->tail->used + size > FIFO_CHUNK_BYTES) && !fifo_grow(fifo, pool))
        return NULL;

    void *record = fifo->tail->bytes + fifo->tail->used;

    fifo->tail->used += size;
    fifo->count++;
    return record;
}

static inline void *fifo_first(const struct fifo *fifo)
{
    return fifo->head ? fifo->head->bytes + fifo->offset : NULL;
}

/* `size` is what the first record was pushed with. */
static inline void fifo_pop(struct fifo *fifo, struct fifo_pool *pool, size_t size)
{
    struct fifo_chunk *chunk = fifo->head;

    fifo->count--;
    fifo->offset += size;
    if (fifo->offset < chunk->used)
        return;

    fifo->offset = 0;
    fifo->chunk_count--;
    fifo->head = chunk->next;
    if (!fifo->head)
        fifo->tail = NULL;
    chunk->next = pool->spare;
    pool->spare = chunk;
    pool->count++;
}
