#include "daemon/device/software/receive.h"

#include "daemon/device/software/keys.h"
#include "daemon/device/software/state.h"

#include <inttypes.h>
#include <string.h>

#define WAKE_UPS_PER_ROUND 8

static struct soft_srq *soft_srq_of(struct device_srq *srq)
{
    return container_of(srq, struct soft_srq, base);
}

static size_t receive_size(unsigned num_sge)
{
    return sizeof(struct soft_receive) + num_sge * sizeof(struct ibv_sge);
}

/* A few in each round, until one finds the SRQ empty, so that one receive wakes no crowd. */
static bool wake_waiters(struct polled *waking)
{
    struct list *waiters = &container_of(waking, struct soft_srq, waking)->waiters;

    for (unsigned i = 0; i < WAKE_UPS_PER_ROUND && !list_is_empty(waiters); i++)
        runnable_wake(&container_of(list_shift(waiters), struct soft_qp, waiter_link)->runnable);
    if (list_is_empty(waiters))
        list_remove(&waking->link);
    return true;
}

int soft_create_srq(const struct device_srq_attr *attr, void *user, struct device_srq **srq,
                    struct error *error)
{
    struct device_context *context = attr->pd->context;

    if (attr->limits.max_wr < 1 || attr->limits.max_wr > SOFT_MAX_WR)
        return refuse(error, EINVAL, "max_wr is %u; an SRQ of %s holds 1 to %d receives",
                      attr->limits.max_wr, context->device->name, SOFT_MAX_WR);
    if (attr->limits.max_sge > SOFT_MAX_SGE)
        return refuse(error, EINVAL, "max_sge is %u; %s allows %d", attr->limits.max_sge,
                      context->device->name, SOFT_MAX_SGE);

    struct soft_srq *queue = soft_object_new(context, KIND_SRQ, sizeof(*queue), error);

    if (!queue)
        return -ENOMEM;
    if (attr->xrcd) {
        queue->base.srq_num = numbers_add(&soft_device_of(context)->srqs, queue);
        if (queue->base.srq_num == 0) {
            soft_object_free(context, KIND_SRQ, queue);
            return refuse_no_memory(error);
        }
        queue->domain = soft_domain_of(attr->xrcd);
        queue->cq = attr->cq;
    }
    queue->base.context = context;
    queue->base.user = user;
    queue->pd = attr->pd;
    queue->limits.max_wr = attr->limits.max_wr;
    queue->limits.max_sge = MAX(attr->limits.max_sge, 1);
    queue->waking = (struct polled){.share = soft_owner_of(context), .poll = wake_waiters};
    list_init(&queue->waiters);
    list_init(&queue->claimants);
    *srq = &queue->base;
    return 0;
}

int soft_set_srq_limit(struct device_srq *srq, uint32_t limit, struct error *error)
{
    struct ibv_srq_attr *limits = &soft_srq_of(srq)->limits;

    if (limit > limits->max_wr)
        return refuse(error, EINVAL, "srq_limit %u is more than the %u receives that the SRQ holds",
                      limit, limits->max_wr);
    limits->srq_limit = limit;
    return 0;
}

int soft_query_srq(struct device_srq *srq, struct ibv_srq_attr *attr, struct error *error)
{
    *attr = soft_srq_of(srq)->limits;
    return 0;
}

int soft_destroy_srq(struct device_srq *srq, struct error *error)
{
    struct soft_srq *queue = soft_srq_of(srq);
    struct soft_device *device = soft_device_of(srq->context);

    /* XRC targets do not depend on the SRQs that they fill, so they may still be at it. */
    while (!list_is_empty(&queue->claimants))
        soft_drop_claim(list_first(&queue->claimants, struct soft_qp, claimant_link));
    while (!list_is_empty(&queue->waiters))
        wake_waiters(&queue->waking);
    list_remove(&queue->waking.link);
    if (queue->domain)
        numbers_remove(&device->srqs, srq->srq_num);
    fifo_clear(&queue->receives);
    soft_object_free(srq->context, KIND_SRQ, queue);
    return 0;
}

static int enqueue(struct fifo *receives, uint32_t max_wr, uint32_t max_sge,
                   const struct device_recv_wr *wr, struct error *error)
{
    if (wr->num_sge > max_sge)
        return refuse(error, EINVAL, "the receive has %u SGEs; its queue allows %u", wr->num_sge,
                      max_sge);
    if (receives->count >= max_wr)
        return refuse(error, ENOMEM, "the receive queue is full, with %u requests", max_wr);

    struct soft_receive *receive = fifo_push(receives, receive_size(wr->num_sge));

    if (!receive)
        return refuse_no_memory(error);
    receive->wr_id = wr->wr_id;
    receive->num_sge = wr->num_sge;
    for (unsigned i = 0; i < wr->num_sge; i++)
        receive->sg_list[i] = wr->sg_list[i];
    return 0;
}

static bool has_own_receive_queue(const struct soft_qp *qp)
{
    return qp->recv_cq && !qp->srq;
}

int soft_post_recv(struct device_qp *qp, const struct device_recv_wr *wr, struct error *error)
{
    struct soft_qp *pair = soft_qp_of(qp);

    if (!has_own_receive_queue(pair))
        return refuse(error, EINVAL, "QP %u has no receive queue of its own", pair->number);
    if (pair->state == IBV_QPS_RESET)
        return refuse(error, EINVAL, "QP %u is in RESET; receives can be posted from INIT on",
                      pair->number);

    int result = enqueue(&pair->receives, pair->attr.cap.max_recv_wr, pair->attr.cap.max_recv_sge,
                         wr, error);

    if (result < 0)
        return result;
    if (pair->state == IBV_QPS_ERR)
        runnable_wake(&pair->runnable);
    else if (pair->starved && pair->device->link->receive_posted)
        pair->device->link->receive_posted(pair);
    pair->starved = false;
    return 0;
}

int soft_post_srq_recv(struct device_srq *srq, const struct device_recv_wr *wr, struct error *error)
{
    struct soft_srq *queue = soft_srq_of(srq);

    if (!list_is_empty(&queue->waiters))
        polled_start(&queue->waking);
    return enqueue(&queue->receives, queue->limits.max_wr, queue->limits.max_sge, wr, error);
}

/* Asks the daemon for receives until there are `wanted`, or it has no more. */
static bool refill_srq(struct soft_srq *srq, uint32_t wanted)
{
    while (srq->receives.count < wanted) {
        uint32_t before = srq->receives.count;

        srq->base.context->callbacks->refill_srq(srq->base.user);
        if (srq->receives.count == before)
            return false;
    }
    return true;
}

const struct soft_receive *soft_next_receive(struct soft_qp *qp, struct soft_srq *srq)
{
    if (qp->claimed_from && qp->claimed_from != srq)
        soft_flush_claim(qp);
    if (qp->receives.count > 0)
        return fifo_first(&qp->receives);
    if (srq) {
        if (!refill_srq(srq, 1))
            list_remove(&srq->waking.link);
        return fifo_first(&srq->receives);
    }

    const struct device_qp *holder = &list_first(&qp->holds, struct soft_hold, link)->base;

    holder->context->callbacks->refill_qp(holder->user);
    qp->starved = qp->receives.count == 0;
    return fifo_first(&qp->receives);
}

enum ibv_wc_status soft_open_receive(const struct device_pd *pd, const struct soft_receive *receive,
                                     uint64_t length, struct soft_spans *spans,
                                     struct soft_fault *fault)
{
    uint64_t room = 0;

    for (unsigned i = 0; i < receive->num_sge; i++)
        room += receive->sg_list[i].length;
    if (room < length) {
        (void)soft_fault_public(
            fault, "the receive has room for %" PRIu64 " byte%s, and the message needs %" PRIu64,
            room, soft_plural(room), length);
        return IBV_WC_LOC_LEN_ERR;
    }
    if (!soft_access_local(pd, receive->sg_list, receive->num_sge, IBV_ACCESS_LOCAL_WRITE, length,
                           spans, fault))
        return IBV_WC_LOC_PROT_ERR;
    return IBV_WC_SUCCESS;
}

static void check_limit(struct soft_srq *srq)
{
    if (refill_srq(srq, srq->limits.srq_limit))
        return;
    srq->limits.srq_limit = 0;
    soft_raise_event(srq->base.context, IBV_EVENT_SRQ_LIMIT_REACHED, srq->base.user, NULL);
}

bool soft_claim_receive(struct soft_qp *qp, struct soft_srq *srq)
{
    if (!srq || qp->claimed_from)
        return true;

    const struct soft_receive *receive = fifo_first(&srq->receives);
    size_t size = receive_size(receive->num_sge);
    void *claimed = fifo_push(&qp->receives, size);

    if (!claimed)
        return false;
    memcpy(claimed, receive, size);
    fifo_pop(&srq->receives, size);
    qp->claimed_from = srq;
    list_append(&srq->claimants, &qp->claimant_link);
    check_limit(srq);
    return true;
}

void soft_complete_receive(struct soft_qp *qp, struct soft_srq *srq, struct device_wc *completion)
{
    bool from_srq = srq && !qp->claimed_from;
    struct fifo *receives = from_srq ? &srq->receives : &qp->receives;
    const struct soft_receive *receive = fifo_first(receives);

    completion->wc.wr_id = receive->wr_id;
    fifo_pop(receives, receive_size(receive->num_sge));
    soft_drop_claim(qp);
    soft_complete(qp, soft_receiving_cq(qp, srq), completion);
    if (from_srq)
        check_limit(srq);
}

bool soft_flush_receive(struct soft_qp *qp)
{
    if (!has_own_receive_queue(qp) || !soft_next_receive(qp, NULL))
        return false;
    soft_complete_receive(qp, NULL, &(struct device_wc){.wc.status = IBV_WC_WR_FLUSH_ERR});
    return true;
}
