/*
 * Completion and asynchronous events. Each is acknowledged as it is read, since libibverbs makes a
 * destroy wait for that.
 */
#include "daemon/device/ibverbs/backend.h"

/* From each descriptor, in one call. */
#define EVENT_BUDGET 64

static int read_completion_event(struct ibverbs_context *context)
{
    struct ibv_cq *verbs_cq;
    void *cq;
    int result = verbs_status(ibv_get_cq_event(context->channel, &verbs_cq, &cq));

    if (result < 0)
        return result;
    ibv_ack_cq_events(verbs_cq, 1);
    ibverbs_cq_notified(cq);
    return 0;
}

/* False for an event about something that the backend never makes. */
static bool translate(const struct ibv_async_event *raw, struct device_event *event)
{
    struct ibverbs_qp *qp;

    switch (raw->event_type) {
    case IBV_EVENT_CQ_ERR:
        event->user = ((struct ibverbs_cq *)raw->element.cq->cq_context)->base.user;
        return true;
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED:
        event->user = ((struct ibverbs_srq *)raw->element.srq->srq_context)->base.user;
        return true;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        ibverbs_qp_ask_state(raw->element.qp->qp_context, ibv_event_type_str(raw->event_type));
        /* fall through */
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_PATH_MIG:
    case IBV_EVENT_PATH_MIG_ERR:
        qp = raw->element.qp->qp_context;
        event->user = qp->base.user;
        return true;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
    case IBV_EVENT_GID_CHANGE:
        event->port = (uint8_t)raw->element.port_num;
        return true;
    default:
        return false;
    }
}

static int read_async_event(struct ibverbs_context *context)
{
    struct ibv_async_event raw;
    struct device_event event = {0};
    int result = verbs_status(ibv_get_async_event(context->verbs, &raw));
    bool wanted;

    if (result < 0)
        return result;
    event.type = raw.event_type;
    wanted = translate(&raw, &event);
    ibv_ack_async_event(&raw);
    if (event.type == IBV_EVENT_DEVICE_FATAL)
        return -EIO;
    if (wanted)
        context->base.host->async_event(context->base.user, &event);
    return 0;
}

static void drain(struct ibverbs_context *context, int (*read_event)(struct ibverbs_context *))
{
    int result = 0;

    for (int count = 0; count < EVENT_BUDGET && result == 0 && !context->gone; count++)
        result = read_event(context);
    if (result == -EIO)
        context->gone = true;
}

int ibverbs_read_events(struct device_context *base)
{
    static const struct device_event fatal = {
        .type = IBV_EVENT_DEVICE_FATAL,
        .reason = "the device was removed or has failed",
    };
    struct ibverbs_context *context = context_of(base);

    drain(context, read_completion_event);
    drain(context, read_async_event);
    if (!context->gone)
        return 0;
    if (!context->told_gone) {
        context->told_gone = true;
        base->host->async_event(base->user, &fatal);
    }
    return -EIO;
}
