/*
 * A queue of records of varying size, in small chunks that all queues share. An empty queue holds
 * no memory whatever its depth, a busy one allocates nothing, and records never move.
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

/* Empty when zeroed. */
struct fifo {
    struct fifo_chunk *head, *tail;
    uint32_t offset; /* of the first record, in `head` */
    uint32_t count;
};

bool fifo_grow(struct fifo *fifo);
void fifo_shrink(struct fifo *fifo);
void fifo_clear(struct fifo *fifo);
void fifo_free_spare_chunks(void);

/* Room for a new last record, or NULL if memory ran out. */
static inline void *fifo_push(struct fifo *fifo, size_t size)
{
    if ((!fifo->tail || fifo->tail->used + size > FIFO_CHUNK_BYTES) && !fifo_grow(fifo))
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
static inline void fifo_pop(struct fifo *fifo, size_t size)
{
    fifo->count--;
    fifo->offset += size;
    if (fifo->offset == fifo->head->used)
        fifo_shrink(fifo);
}
