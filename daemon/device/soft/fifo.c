#include "daemon/device/soft/fifo.h"

#include <stdlib.h>

#define SPARE_CHUNKS 512
#define CHUNKS_PER_TRIM 64

static struct fifo_chunk *take_spare(struct fifo_pool *pool)
{
    struct fifo_chunk *chunk = pool->spare;

    pool->spare = chunk->next;
    pool->count--;
    return chunk;
}

bool fifo_grow(struct fifo *fifo, struct fifo_pool *pool)
{
    struct fifo_chunk *chunk = pool->spare ? take_spare(pool) : malloc(sizeof(*chunk));

    if (!chunk)
        return false;
    chunk->next = NULL;
    chunk->used = 0;
    if (fifo->tail)
        fifo->tail->next = chunk;
    else
        fifo->head = chunk;
    fifo->tail = chunk;
    fifo->chunk_count++;
    return true;
}

void fifo_clear(struct fifo *fifo, struct fifo_pool *pool)
{
    if (!fifo->head)
        return;
    fifo->tail->next = pool->spare;
    pool->spare = fifo->head;
    pool->count += fifo->chunk_count;
    *fifo = (struct fifo){0};
}

bool fifo_pool_trim(struct fifo_pool *pool)
{
    for (unsigned i = 0; i < CHUNKS_PER_TRIM && pool->count > SPARE_CHUNKS; i++)
        free(take_spare(pool));
    return pool->count > SPARE_CHUNKS;
}

void fifo_pool_release(struct fifo_pool *pool)
{
    while (pool->spare)
        free(take_spare(pool));
}
