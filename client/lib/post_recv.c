/* Posting receives. */
#include "client/lib/post.h"

/* With this many more in the device than in the ring, the daemon refills it in time. */
#define SAFE_RECEIVES 16

static int build(struct slot *slot, uint32_t index, const struct ibv_recv_wr *request)
{
    struct queue *queue = &slot->object->queues->sides[SIDE_RECEIVE];
    struct ring_recv *entry = ring_entry(&queue->ring, index);

    if ((uint32_t)request->num_sge > queue->max_sge)
        return fail(EINVAL, "the request has %d SGEs; the receive queue takes at most %u",
                    request->num_sge, queue->max_sge);
    if (!room_is_free(slot, SIDE_RECEIVE, index))
        return fail(ENOMEM, "the receive queue is full at %u requests", queue->depth);
    entry->count = request->num_sge;
    entry->wr_id = request->wr_id;
    post_copy_sges(entry + 1, request->sg_list, request->num_sge);
    return 0;
}

/* Whether the device may run out of receives before the daemon has given it those up to `end`. */
static bool may_run_dry(const struct queue *queue, uint32_t end)
{
    uint32_t consumed = atomic_load_explicit(&queue->ring.header->consumed, memory_order_acquire);
    uint32_t retired = atomic_load_explicit(&queue->ring.header->retired, memory_order_acquire);
    int32_t in_ring = (int32_t)(end - consumed), in_device = (int32_t)(consumed - retired);

    return in_ring > 0 && in_device < in_ring + SAFE_RECEIVES;
}

static void wait_for_device(struct verbsd *connection, uint64_t id, enum kind kind, uint32_t end)
{
    for (uint32_t turn = 0; wait_for_daemon(connection->wake_page, turn); turn++) {
        struct slot *slot = table_lock(&connection->table, id, kind, SIDE_RECEIVE);
        bool must_wait;

        if (!slot)
            return;
        must_wait = may_run_dry(&slot->object->queues->sides[SIDE_RECEIVE], end);
        spinlock_give(&slot->locks[SIDE_RECEIVE]);
        if (!must_wait)
            return;
    }
    wake_by_request(connection, id);
}

/* Leaves *next at the first request that was not posted. */
static int post(struct verbsd *connection, uint64_t id, enum kind kind,
                const struct ibv_recv_wr **next)
{
    struct queue *queue;
    struct slot *slot;
    uint32_t count = 0, end;
    bool must_wait;
    int error =
        post_lock(connection, id, kind, SIDE_RECEIVE,
                  "the QP has no receive queue: it uses an SRQ, or is of an XRC type", &slot);

    if (error)
        return error;
    queue = &slot->object->queues->sides[SIDE_RECEIVE];
    if (kind == KIND_QP && post_qp_state(queue) == IBV_QPS_RESET)
        error = fail(EINVAL, "a QP in RESET takes no receives");
    while (*next && !error) {
        error = build(slot, queue->index + count, *next);
        if (!error) {
            *next = (*next)->next;
            count++;
        }
    }
    end = queue->index + count;
    must_wait = count && (queue_flags(queue) & RING_WAIT_FOR_RECEIVES) && may_run_dry(queue, end);
    post_commit(connection, slot, SIDE_RECEIVE, count);
    if (must_wait)
        wait_for_device(connection, id, kind, end);
    return error;
}

static int post_list(struct verbsd *connection, uint64_t id, enum kind kind,
                     const struct ibv_recv_wr *requests, const struct ibv_recv_wr **bad)
{
    int error = post(connection, id, kind, &requests);

    if (error && bad)
        *bad = requests;
    return error;
}

int verbsd_post_recv(struct verbsd *connection, verbsd_qp qp, const struct ibv_recv_wr *requests,
                     const struct ibv_recv_wr **bad)
{
    return post_list(connection, qp.id, KIND_QP, requests, bad);
}

int verbsd_post_srq_recv(struct verbsd *connection, verbsd_srq srq,
                         const struct ibv_recv_wr *requests, const struct ibv_recv_wr **bad)
{
    return post_list(connection, srq.id, KIND_SRQ, requests, bad);
}
