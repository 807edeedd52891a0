#include "client/lib/objects/queue.h"

#include <stdlib.h>

static void on_drop(void *table, const struct ring_completion *completion)
{
    room_free(table, completion);
}

static void purge(struct verbsd *connection, struct object *cq, uint32_t *numbers, size_t count)
{
    struct queue *queue = cq_queue(cq);
    struct slot *slot = table_lock(&connection->table, cq->id, KIND_CQ, SIDE_COMPLETIONS);

    if (!slot)
        return;
    queue->index =
        ring_purge(&queue->ring, queue->index, numbers, count, on_drop, &connection->table);
    atomic_store_explicit(&queue->ring.header->head, queue->index, memory_order_release);
    cq_unlock(slot);
}

static bool remember(struct object *cq, uint32_t number)
{
    struct cq_purge *pending = &cq->queues->cq.purge;

    if (pending->count == pending->capacity) {
        size_t capacity = MAX(2 * pending->capacity, 8);
        uint32_t *numbers = reallocarray(pending->numbers, capacity, sizeof(*numbers));

        if (!numbers)
            return false;
        pending->numbers = numbers;
        pending->capacity = capacity;
    }
    pending->numbers[pending->count++] = number;
    return true;
}

void purge_add(struct verbsd *connection, struct list *cqs, const struct object *qp)
{
    uint32_t number = qp->queues->qp.number;

    for (uint32_t index = 0; index < qp->use_count; index++) {
        struct object *cq = table_find(&connection->table, qp->uses[index].id);

        if (!cq || cq->kind != KIND_CQ)
            continue;
        if (!remember(cq, number))
            purge(connection, cq, &number, 1);
        else if (!list_is_linked(&cq->queues->cq.purge.link))
            list_append(cqs, &cq->queues->cq.purge.link);
        cq->queues->cq.purge.cq = cq;
    }
}

static void forget(struct object *cq)
{
    struct cq_purge *pending = &cq->queues->cq.purge;

    list_remove(&pending->link);
    free(pending->numbers);
    *pending = (struct cq_purge){0};
}

void purge_run(struct verbsd *connection, struct list *cqs)
{
    while (!list_is_empty(cqs)) {
        struct cq_purge *pending = container_of(list_shift(cqs), struct cq_purge, link);

        purge(connection, pending->cq, pending->numbers, pending->count);
        forget(pending->cq);
    }
}

void purge_all(struct verbsd *connection, struct object *cq)
{
    struct queue *queue = cq_queue(cq);
    const struct ring_completion *completion;

    forget(cq);
    while ((completion = ring_peek(&queue->ring, queue->index++)))
        room_free(&connection->table, completion);
}
