#include "daemon/device/software/state.h"

#include "daemon/device/software/cq.h"

static const char *text_for(const struct soft_fault *fault, const struct soft_hold *hold)
{
    return fault ? soft_fault_text(fault, soft_owner_of(hold->base.context)) : NULL;
}

void soft_raise_qp_event(const struct soft_qp *qp, enum ibv_event_type type,
                         const struct soft_fault *fault)
{
    list_for_each (hold, &qp->holds, struct soft_hold, link) {
        if (type == IBV_EVENT_QP_LAST_WQE_REACHED || type == IBV_EVENT_SQ_DRAINED)
            soft_raise_event_in_order(hold->base.context, type, hold->base.user);
        else
            soft_raise_event(hold->base.context, type, hold->base.user, text_for(fault, hold));
    }
}

void soft_flush_claim(struct soft_qp *qp)
{
    struct soft_srq *srq = qp->claimed_from;

    if (!srq)
        return;

    const struct soft_receive *receive = fifo_first(&qp->receives);
    struct device_wc flushed = {
        .wc = {.wr_id = receive->wr_id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp->number}};

    fifo_clear(&qp->receives);
    list_remove(&qp->claimant_link);
    qp->claimed_from = NULL;
    soft_cq_add(srq->cq ? srq->cq : qp->recv_cq, &flushed);
}

static void abandon_sends(struct soft_qp *qp)
{
    soft_rewind(qp);
    qp->sends_to_drain = 0;
}

static void reset(struct soft_qp *qp)
{
    soft_flush_claim(qp);
    fifo_clear(&qp->sends);
    fifo_clear(&qp->receives);
    abandon_sends(qp);
    list_remove(&qp->runnable.link);
    qp->sends_to_flush = 0;
    qp->established = qp->starved = false;
    qp->epoch = ++qp->device->latest_epoch;
    qp->attr = (struct ibv_qp_attr){.cap = qp->attr.cap};
}

void soft_enter_state(struct soft_qp *qp, enum ibv_qp_state state)
{
    enum ibv_qp_state previous = qp->state;

    qp->device->link->enter_state(qp, state);
    /* Even in RESET, a request that was posted to fail may be queued. */
    if (state == previous && state != IBV_QPS_RESET)
        return;
    qp->state = state;

    switch (state) {
    case IBV_QPS_RESET:
        reset(qp);
        return;
    case IBV_QPS_RTS:
        if (previous == IBV_QPS_SQE)
            qp->sends_to_flush = qp->sends.count;
        break;
    case IBV_QPS_SQD:
        qp->sends_to_drain = qp->sends.count;
        if (qp->sends_to_drain == 0 && qp->attr.en_sqd_async_notify)
            soft_raise_qp_event(qp, IBV_EVENT_SQ_DRAINED, NULL);
        break;
    case IBV_QPS_SQE:
        abandon_sends(qp);
        break;
    case IBV_QPS_ERR:
        abandon_sends(qp);
        soft_flush_claim(qp);
        if (qp->srq)
            soft_raise_qp_event(qp, IBV_EVENT_QP_LAST_WQE_REACHED, NULL);
        break;
    default:
        break;
    }
    if (qp->sends.count > 0 || state == IBV_QPS_ERR)
        runnable_wake(&qp->runnable);
}

void soft_fail_qp(struct soft_qp *qp, enum ibv_qp_state state, const struct soft_fault *fault)
{
    if (qp->state == state || qp->state == IBV_QPS_ERR)
        return;
    /* First, so that whoever hears of the last WQE already finds the QP failed. */
    list_for_each (hold, &qp->holds, struct soft_hold, link) {
        const struct device_host *host = hold->base.context->host;

        if (host->qp_failed)
            host->qp_failed(hold->base.user, state, text_for(fault, hold));
    }
    soft_enter_state(qp, state);
}

void soft_complete(struct soft_qp *qp, struct device_cq *cq, struct device_wc *completion)
{
    struct soft_fault fault;

    completion->wc.qp_num = qp->number;
    if (soft_cq_add(cq, completion) || qp->state == IBV_QPS_ERR)
        return;
    (void)soft_fault_public(&fault, "its CQ overran");
    soft_fail_qp(qp, IBV_QPS_ERR, &fault);
    soft_raise_qp_event(qp, IBV_EVENT_QP_FATAL, &fault);
}
