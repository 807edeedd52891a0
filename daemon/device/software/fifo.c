#include "daemon/device/software/fifo.h"

#include <stdlib.h>

#define MAX_SPARE_CHUNKS 512

static struct fifo_chunk *spare[MAX_SPARE_CHUNKS];
static unsigned spare_count;

bool fifo_grow(struct fifo *fifo)
{
    struct fifo_chunk *chunk = spare_count ? spare[--spare_count] : malloc(sizeof(*chunk));

    if (!chunk)
        return false;
    chunk->next = NULL;
    chunk->used = 0;
    if (fifo->tail)
        fifo->tail->next = chunk;
    else
        fifo->head = chunk;
    fifo->tail = chunk;
    return true;
}

void fifo_shrink(struct fifo *fifo)
{
    struct fifo_chunk *chunk = fifo->head;

    fifo->offset = 0;
    fifo->head = chunk->next;
    if (!fifo->head)
        fifo->tail = NULL;
    if (spare_count < MAX_SPARE_CHUNKS)
        spare[spare_count++] = chunk;
    else
        free(chunk);
}

void fifo_clear(struct fifo *fifo)
{
    while (fifo->head)
        fifo_shrink(fifo);
    fifo->count = 0;
}

void fifo_free_spare_chunks(void)
{
    while (spare_count)
        free(spare[--spare_count]);
}
