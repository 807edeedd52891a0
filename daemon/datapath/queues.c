#include "daemon/datapath/queues.h"

uint64_t linger_ns, sends_posted;
struct list cqs_to_announce = LIST_INITIALIZER(cqs_to_announce);

/* A `worked_ns` of 0 is stamped by the next round, which saves reading the clock here. */
void lane_start_polling(struct lane *lane)
{
    if (list_is_linked(&lane->polled.link) || lane->client->leaving)
        return;
    lane->worked_ns = 0;
    polled_start(&lane->polled);
    if (lane->page)
        atomic_store_explicit(&lane->page->watched, 1, memory_order_relaxed);
}

void work_queue_start_polling(struct work_queue *queue)
{
    struct lane *lane;

    if (!queue->memory.ring.header || list_is_linked(&queue->polled_link))
        return;
    lane = queue->owner->client->lane;
    queue->worked_ns = 0;
    atomic_store_explicit(&queue->memory.ring.header->watched, 1, memory_order_relaxed);
    /* Receives go to the device before the sends that may invite the peer to use them. */
    if (queue->receives)
        list_prepend(&lane->polled_queues, &queue->polled_link);
    else
        list_append(&lane->polled_queues, &queue->polled_link);
    lane_start_polling(lane);
}

void cq_start_polling(struct cq *cq)
{
    cq->worked_ns = 0;
    /* One that its device would not destroy is left alone until the context closes. */
    if (list_is_linked(&cq->polled.link) || !cq->object.owner.to)
        return;
    if (cq->object.context->device->is_software)
        list_append(&cqs_to_announce, &cq->polled.link);
    else
        polled_start(&cq->polled);
}

void context_resume_polling(struct context *context)
{
    while (!list_is_empty(&context->paused_queues))
        work_queue_start_polling(
            container_of(list_shift(&context->paused_queues), struct work_queue, polled_link));
    while (!list_is_empty(&context->paused_cqs))
        cq_start_polling(container_of(list_shift(&context->paused_cqs), struct cq, polled.link));
}
