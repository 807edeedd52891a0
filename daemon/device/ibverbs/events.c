/*
 * What a device does of its own accord: it stops QPs, and raises completion and asynchronous
 * events. Each event is acknowledged as it is read, since libibverbs makes a destroy wait for that.
 */
#include "daemon/device/ibverbs/backend.h"

/* From each descriptor, in one call. */
#define EVENT_BUDGET 64

static bool is_stopped(enum ibv_qp_state state)
{
    return state == IBV_QPS_ERR || state == IBV_QPS_SQE;
}

/* False unless it is news that the QP has stopped. */
static bool record_state(struct ibverbs_qp *qp, enum ibv_qp_state state)
{
    if (!is_stopped(state) || state == qp->state)
        return false;
    qp->state = state;
    ibverbs_qp_posted(qp); /* for what was posted since it stopped */
    return true;
}

static void report_state(struct ibverbs_qp *qp, enum ibv_qp_state state, const char *reason)
{
    const struct device_callbacks *callbacks = qp->base.context->callbacks;

    if (record_state(qp, state) && callbacks->qp_failed)
        callbacks->qp_failed(qp->base.user, state, reason);
}

static int query(struct ibverbs_qp *qp, struct ibv_qp_attr *attr, unsigned mask)
{
    struct ibv_qp_init_attr init;

    *attr = (struct ibv_qp_attr){0};
    return verbs_status(ibv_query_qp(qp->object.qp, attr, (int)mask, &init));
}

int ibverbs_query_qp(struct device_qp *qp, struct ibv_qp_attr *attr, struct error *error)
{
    int result = query(qp_of(qp), attr, STANDARD_QP_ATTRIBUTES);

    if (result == 0)
        record_state(qp_of(qp), attr->qp_state);
    return ibverbs_explain(qp->context->device, result, error, "query QP %u", qp->qp_num);
}

/* A driver that flushes lazily needs these calls in the midst of posting, and has no firmware. */
static bool defers_commands(const struct ibverbs_qp *qp)
{
    return qp->base.context->callbacks->query_qp_later &&
           !context_of(qp->base.context)->driver->lazy_flush;
}

/* Has the device asked whether it has stopped the QP, and if so the daemon told. */
static void ask_state(struct ibverbs_qp *qp, const char *reason)
{
    struct ibv_qp_attr attr;

    if (qp->state == IBV_QPS_ERR)
        return;
    if (defers_commands(qp))
        qp->base.context->callbacks->query_qp_later(qp->base.user, reason);
    else if (query(qp, &attr, IBV_QP_STATE) == 0)
        report_state(qp, attr.qp_state, reason);
}

/* A failed completion proves nothing by itself: it may date from before a reset. */
void ibverbs_qp_check_state(struct ibverbs_qp *qp, const char *reason)
{
    if (qp->state != IBV_QPS_RESET && !is_stopped(qp->state))
        ask_state(qp, reason);
}

static void move_to_error(struct ibverbs_qp *qp)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};

    /* Fails only in RESET, which holds no work, or with the device, which has its own event. */
    ibv_modify_qp(qp->object.qp, &attr, IBV_QP_STATE);
}

void ibverbs_qp_fail(struct ibverbs_qp *qp, const char *reason)
{
    if (qp->state == IBV_QPS_ERR)
        return;
    if (defers_commands(qp))
        qp->base.context->callbacks->stop_qp_later(qp->base.user, reason);
    else
        move_to_error(qp);
    report_state(qp, IBV_QPS_ERR, reason);
}

void ibverbs_qp_posted(struct ibverbs_qp *qp)
{
    if (qp->state == IBV_QPS_ERR && context_of(qp->base.context)->driver->lazy_flush)
        move_to_error(qp);
}

void ibverbs_cq_notified(struct ibverbs_cq *cq)
{
    cq->armed = false;
    cq->base.context->callbacks->cq_event(cq->base.user);
}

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
        ask_state(raw->element.qp->qp_context, ibv_event_type_str(raw->event_type));
        /* fall through */
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_PATH_MIG:
    case IBV_EVENT_PATH_MIG_ERR:
        event->user = ((struct ibverbs_qp *)raw->element.qp->qp_context)->base.user;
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
        context->base.callbacks->async_event(context->base.user, &event);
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
        base->callbacks->async_event(base->user, &fatal);
    }
    return -EIO;
}
