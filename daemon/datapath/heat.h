/* The lists of what the loop polls. Each is served round robin. */
#pragma once

#include "daemon/datapath/queues.h"

extern struct list hot_lanes, hot_cqs;
/* When the current round began. */
extern uint64_t round_ns;
/* By all clients, ever. */
extern uint64_t sends_posted;

/* A `worked_ns` of 0 is stamped by the next round, which saves reading the clock here. */
static inline void lane_heat(struct lane *lane)
{
    if (list_is_linked(&lane->hot_link) || lane->client->leaving)
        return;
    lane->worked_ns = 0;
    list_append(&hot_lanes, &lane->hot_link);
    if (lane->page)
        atomic_store_explicit(&lane->page->watched, 1, memory_order_relaxed);
}

static inline void work_queue_heat(struct work_queue *queue)
{
    struct lane *lane;

    if (!queue->memory.ring.header || list_is_linked(&queue->hot_link))
        return;
    lane = queue->owner->client->lane;
    queue->worked_ns = 0;
    atomic_store_explicit(&queue->memory.ring.header->watched, 1, memory_order_relaxed);
    /* Receives go to the device before the sends that may invite the peer to use them. */
    if (queue->receives)
        list_prepend(&lane->hot_queues, &queue->hot_link);
    else
        list_append(&lane->hot_queues, &queue->hot_link);
    lane_heat(lane);
}

static inline void cq_heat(struct cq *cq)
{
    cq->worked_ns = 0;
    /* One that its device would not destroy is left alone until the context closes. */
    if (!list_is_linked(&cq->hot_link) && cq->object.owner.to)
        list_append(&hot_cqs, &cq->hot_link);
}

/* Takes a hot queue of a paused context off the loop's list. To its client it stays hot. */
static inline void put_aside(struct list *paused, struct list *hot_link)
{
    list_remove(hot_link);
    list_append(paused, hot_link);
}

/* Heats what was put aside. */
void context_heat(struct context *context);

/* Stamps *worked_ns if there was work, and says whether there has been none for `linger_ns`. */
static inline bool has_lingered(uint64_t *worked_ns, bool worked, uint64_t linger_ns)
{
    if (worked || !*worked_ns)
        *worked_ns = round_ns;
    return !worked && round_ns - *worked_ns >= linger_ns;
}

/* Clears a `watched`. The fence orders that before the last look for work: see ring.h. */
static inline void stop_watching(_Atomic uint32_t *watched)
{
    atomic_store_explicit(watched, 0, memory_order_relaxed);
    atomic_thread_fence(memory_order_seq_cst);
}
