#include "daemon/device/soft/state.h"

#include "daemon/device/soft/cq.h"
#include "daemon/device/soft/ready.h"

static const char *text_for(const struct soft_fault *fault, const struct soft_hold *hold)
{
    return fault ? soft_fault_text(fault, soft_owner_of(hold->base.context)) : NULL;
}

void soft_raise_qp_event(const struct soft_qp *qp, enum ibv_event_type type,
                         const struct soft_fault *fault)
{
    list_for_each (hold, &qp->holds, struct soft_hold, link)
        soft_raise_event(hold->base.context, type, hold->base.user, text_for(fault, hold));
}

void soft_flush_claim(struct soft_qp *qp)
{
    struct soft_srq *srq = qp->claimed_from;

    if (!srq)
        return;

    const struct soft_receive *receive = fifo_first(&qp->receives);
    struct ibv_wc wc = {
        .wr_id = receive->wr_id, .status = IBV_WC_WR_FLUSH_ERR, .qp_num = qp->number};

    fifo_clear(&qp->receives, &qp->device->pool);
    list_remove(&qp->claimant_link);
    qp->claimed_from = NULL;
    soft_cq_add(srq->cq ? srq->cq : qp->recv_cq, &wc, false, NULL);
}

static void abandon_transfer(struct soft_qp *qp)
{
    soft_stop_waiting(qp);
    soft_rewind(qp);
    qp->sends_to_drain = 0;
}

static void reset(struct soft_qp *qp)
{
    abandon_transfer(qp);
    soft_make_idle(qp);
    list_remove(&qp->last_wqe.link);
    soft_flush_claim(qp);
    fifo_clear(&qp->sends, &qp->device->pool);
    fifo_clear(&qp->receives, &qp->device->pool);
    qp->sends_to_flush = 0;
    qp->established = qp->starved = qp->route_arrives = false;
    qp->epoch = ++qp->device->latest_epoch;
    qp->attr = (struct ibv_qp_attr){.cap = qp->attr.cap};
}

static void raise_last_wqe(struct copy_barrier *barrier)
{
    soft_raise_qp_event(container_of(barrier, struct soft_qp, last_wqe),
                        IBV_EVENT_QP_LAST_WQE_REACHED, NULL);
}

static void announce_last_wqe(struct soft_qp *qp)
{
    const struct soft_context *context = container_of(qp->pd->context, struct soft_context, base);

    qp->last_wqe.passed = raise_last_wqe;
    if (!context->fence ||
        !copy_barrier_start(&qp->last_wqe, context->base.copier->queue, context->fence))
        raise_last_wqe(&qp->last_wqe);
}

void soft_enter_state(struct soft_qp *qp, enum ibv_qp_state state)
{
    enum ibv_qp_state previous = qp->state;

    soft_wake_peer(qp);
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
        abandon_transfer(qp);
        break;
    case IBV_QPS_ERR:
        abandon_transfer(qp);
        soft_flush_claim(qp);
        if (qp->srq)
            announce_last_wqe(qp);
        break;
    default:
        break;
    }
    if (qp->sends.count > 0 || state == IBV_QPS_ERR)
        soft_make_ready(qp);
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

static void fail_for_overrun(struct soft_qp *qp)
{
    struct soft_fault fault;

    (void)soft_fault_public(&fault, "a completion of QP %u was lost, since its CQ has overrun",
                            qp->number);
    soft_fail_qp(qp, IBV_QPS_ERR, &fault);
    soft_raise_qp_event(qp, IBV_EVENT_QP_FATAL, &fault);
}

void soft_complete(struct soft_qp *qp, struct device_cq *cq, const struct ibv_wc *wc,
                   bool solicited, const char *reason)
{
    if (!soft_cq_add(cq, wc, solicited, reason) && qp->state != IBV_QPS_ERR)
        fail_for_overrun(qp);
}
