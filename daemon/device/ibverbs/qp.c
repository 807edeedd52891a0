/* Queue pairs and their states. */
#include "daemon/device/ibverbs/backend.h"

#include <stdlib.h>

/* Every attribute up to IBV_QP_DEST_QPN. */
#define STANDARD_ATTRIBUTES ((IBV_QP_DEST_QPN << 1) - 1U)
#define CONTROLLED_QKEY 0x80000000U

static const char *state_name(enum ibv_qp_state state)
{
    static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};

    return (unsigned)state < ARRAY_SIZE(names) ? names[state] : "an unknown state";
}

static int check_creation(const struct ibverbs_context *context, const struct device_qp_attr *attr,
                          struct error *error)
{
    const struct ibv_device_attr *most = &context->attributes.orig_attr;
    const struct ibv_qp_cap *cap = &attr->cap;
    const char *name = context->base.device->name;
    bool xrc = attr->type == IBV_QPT_XRC_SEND || attr->type == IBV_QPT_XRC_RECV;
    uint32_t requests = MAX(cap->max_send_wr, attr->srq ? 0 : cap->max_recv_wr);
    uint32_t sges = MAX(cap->max_send_sge, attr->srq ? 0 : cap->max_recv_sge);

    if (!xrc && attr->type != IBV_QPT_RC && attr->type != IBV_QPT_UC && attr->type != IBV_QPT_UD)
        return refuse(error, EOPNOTSUPP, "QP type %d is not offered", (int)attr->type);
    if (xrc && !(most->device_cap_flags & IBV_DEVICE_XRC))
        return refuse(error, EOPNOTSUPP, "%s has no XRC", name);
    if (requests > (uint32_t)most->max_qp_wr)
        return refuse(error, EINVAL, "a queue on %s holds up to %d requests, not %u", name,
                      most->max_qp_wr, requests);
    if (sges > (uint32_t)most->max_sge)
        return refuse(error, EINVAL, "a request on %s has up to %d SGEs, not %u", name,
                      most->max_sge, sges);
    if (cap->max_inline_data > BATCH_INLINE_BYTES)
        return refuse(error, EINVAL, "%s cannot send %u bytes inline", name, cap->max_inline_data);
    return 0;
}

static struct ibv_qp *create_verbs_qp(struct ibv_context *context,
                                      const struct device_qp_attr *attr)
{
    struct ibv_qp_init_attr_ex init = {.qp_type = attr->type};

    if (attr->type == IBV_QPT_XRC_RECV) {
        init.comp_mask = IBV_QP_INIT_ATTR_XRCD;
        init.xrcd = xrcd_of(attr->xrcd)->object.xrcd;
        return ibv_create_qp_ex(context, &init);
    }
    init.comp_mask = IBV_QP_INIT_ATTR_PD;
    init.pd = pd_of(attr->pd)->object.pd;
    init.send_cq = cq_of(attr->send_cq)->object.cq;
    init.recv_cq = attr->recv_cq ? cq_of(attr->recv_cq)->object.cq : NULL;
    init.srq = attr->srq ? srq_of(attr->srq)->object.srq : NULL;
    init.cap = attr->cap;
    /* A decoy has one SGE. */
    init.cap.max_send_sge = MAX(init.cap.max_send_sge, 1);
    init.cap.max_recv_sge = MAX(init.cap.max_recv_sge, 1);
    if (!init.recv_cq || init.srq)
        init.cap.max_recv_wr = init.cap.max_recv_sge = 0;
    return ibv_create_qp_ex(context, &init);
}

/* Takes over `verbs`, and destroys it on failure. */
static int wrap(struct ibverbs_context *context, struct ibv_qp *verbs, struct device_cq *send_cq,
                void *user, struct device_qp **made, struct error *error)
{
    struct ibverbs_qp *qp = calloc(1, sizeof(*qp));

    if (qp)
        qp->base = (struct device_qp){&context->base, user, verbs->qp_num};
    if (!qp || (send_cq && keymap_insert(&context->qps, &qp->base.qp_num) < 0)) {
        ibv_destroy_qp(verbs);
        free(qp);
        return refuse_no_memory(error);
    }
    verbs->qp_context = qp;
    qp->object.qp = verbs;
    qp->send_cq = send_cq ? cq_of(send_cq) : NULL;
    list_init(&qp->notebook.notes);
    list_init(&qp->windows);
    ibverbs_object_add(context, &qp->object, IBVERBS_QP);
    *made = &qp->base;
    return 0;
}

int ibverbs_create_qp(struct device_context *base, const struct device_qp_attr *attr, void *user,
                      struct device_qp **made, struct error *error)
{
    struct ibverbs_context *context = context_of(base);
    const struct ibv_qp_cap *cap = &attr->cap;
    struct ibv_qp *verbs;
    int result = check_creation(context, attr, error);

    if (result < 0)
        return result;
    result = verbs_create(verbs, create_verbs_qp(context->verbs, attr));
    if (result < 0)
        return ibverbs_explain(base->device, result, error,
                               "create a QP for %u sends of %u SGEs or %u inline bytes and %u "
                               "receives of %u SGEs",
                               cap->max_send_wr, cap->max_send_sge, cap->max_inline_data,
                               cap->max_recv_wr, cap->max_recv_sge);
    return wrap(context, verbs, attr->send_cq, user, made, error);
}

int ibverbs_open_qp(struct device_xrcd *xrcd, uint32_t qp_num, void *user, struct device_qp **made,
                    struct error *error)
{
    struct ibverbs_context *context = context_of(xrcd->context);
    struct ibv_qp_open_attr attr = {
        .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        .qp_num = qp_num,
        .xrcd = xrcd_of(xrcd)->object.xrcd,
        .qp_type = IBV_QPT_XRC_RECV,
    };
    struct ibv_qp *verbs;
    int result = verbs_create(verbs, ibv_open_qp(context->verbs, &attr));

    if (result == -EINVAL)
        return refuse(error, EINVAL, "the XRC domain has no target QP %u", qp_num);
    if (result < 0)
        return ibverbs_explain(xrcd->context->device, result, error, "open XRC target QP %u",
                               qp_num);
    return wrap(context, verbs, NULL, user, made, error);
}

static int check_modification(const struct ibverbs_context *context, const struct ibv_qp_attr *attr,
                              unsigned mask, struct error *error)
{
    int result = 0;

    if (mask & (IBV_QP_CAP | IBV_QP_RATE_LIMIT))
        return refuse(error, EOPNOTSUPP, "IBV_QP_CAP and IBV_QP_RATE_LIMIT are not offered");
    if (mask & ~STANDARD_ATTRIBUTES)
        return refuse(error, EINVAL, "unknown QP attributes %#x", mask & ~STANDARD_ATTRIBUTES);
    /* libibverbs narrows it to a byte on its way to the kernel. */
    if ((mask & IBV_QP_STATE) && (unsigned)attr->qp_state > IBV_QPS_ERR)
        return refuse(error, EINVAL, "%u is not a QP state", (unsigned)attr->qp_state);
    /* The kernel would judge this by the daemon's privileges. */
    if ((mask & IBV_QP_QKEY) && (attr->qkey & CONTROLLED_QKEY))
        return refuse(error, EPERM, "Q_Key %#x has its top bit set, which is privileged",
                      attr->qkey);
    if (mask & IBV_QP_PORT)
        result = ibverbs_check_port(context, attr->port_num, error);
    if (result == 0 && (mask & IBV_QP_AV))
        result = ibverbs_check_address(context, &attr->ah_attr, error);
    if (result == 0 && (mask & IBV_QP_ALT_PATH))
        result = ibverbs_check_address(context, &attr->alt_ah_attr, error);
    return result;
}

int ibverbs_modify_qp(struct device_qp *base, const struct ibv_qp_attr *attr, unsigned mask,
                      struct error *error)
{
    struct ibverbs_context *context = context_of(base->context);
    struct ibverbs_qp *qp = qp_of(base);
    struct ibv_qp_attr copy = *attr;
    enum ibv_qp_state from = qp->state, to = (mask & IBV_QP_STATE) ? attr->qp_state : from;
    int result = check_modification(context, attr, mask, error);

    if (result < 0)
        return result;
    result = verbs_status(ibv_modify_qp(qp->object.qp, &copy, (int)mask));
    if (result < 0) {
        if (result != -EIO && (mask & IBV_QP_AV) &&
            ibverbs_explain_address(context, &attr->ah_attr, error) < 0)
            return result;
        return ibverbs_explain(base->context->device, result, error,
                               "move QP %u from %s to %s with attribute mask %#x", base->qp_num,
                               state_name(from), state_name(to), mask);
    }
    if (!(mask & IBV_QP_STATE))
        return 0;
    qp->state = to;
    if (to == IBV_QPS_RESET) {
        qp->receives = 0;
        qp->bypassed = false;
        ibverbs_windows_settle(qp);
        ibverbs_notebook_clear(context, &qp->notebook);
    }
    return 0;
}

static bool is_stopped(enum ibv_qp_state state)
{
    return state == IBV_QPS_ERR || state == IBV_QPS_SQE;
}

/* False unless it is news that the QP has stopped. */
static bool note_state(struct ibverbs_qp *qp, enum ibv_qp_state state)
{
    if (!is_stopped(state) || state == qp->state)
        return false;
    qp->state = state;
    ibverbs_qp_posted(qp); /* for what was posted since it stopped */
    return true;
}

static void report_state(struct ibverbs_qp *qp, enum ibv_qp_state state, const char *reason)
{
    const struct device_host *host = qp->base.context->host;

    if (note_state(qp, state) && host->qp_failed)
        host->qp_failed(qp->base.user, state, reason);
}

static int query(struct ibverbs_qp *qp, struct ibv_qp_attr *attr, unsigned mask)
{
    struct ibv_qp_init_attr init;

    *attr = (struct ibv_qp_attr){0};
    return verbs_status(ibv_query_qp(qp->object.qp, attr, (int)mask, &init));
}

int ibverbs_query_qp(struct device_qp *qp, struct ibv_qp_attr *attr, struct error *error)
{
    int result = query(qp_of(qp), attr, STANDARD_ATTRIBUTES);

    if (result == 0)
        note_state(qp_of(qp), attr->qp_state);
    return ibverbs_explain(qp->context->device, result, error, "query QP %u", qp->qp_num);
}

/* A driver that flushes lazily needs these calls in the midst of posting, and has no firmware. */
static bool leaves_commands_to_host(const struct ibverbs_qp *qp)
{
    return qp->base.context->host->query_qp_later &&
           !context_of(qp->base.context)->driver->lazy_flush;
}

void ibverbs_qp_ask_state(struct ibverbs_qp *qp, const char *reason)
{
    struct ibv_qp_attr attr;

    if (qp->state == IBV_QPS_ERR)
        return;
    if (leaves_commands_to_host(qp))
        qp->base.context->host->query_qp_later(qp->base.user, reason);
    else if (query(qp, &attr, IBV_QP_STATE) == 0)
        report_state(qp, attr.qp_state, reason);
}

/* A failed completion proves nothing by itself: it may date from before a reset. */
void ibverbs_qp_check_state(struct ibverbs_qp *qp, const char *reason)
{
    if (qp->state != IBV_QPS_RESET && !is_stopped(qp->state))
        ibverbs_qp_ask_state(qp, reason);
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
    if (leaves_commands_to_host(qp))
        qp->base.context->host->stop_qp_later(qp->base.user, reason);
    else
        move_to_error(qp);
    report_state(qp, IBV_QPS_ERR, reason);
}

void ibverbs_qp_posted(struct ibverbs_qp *qp)
{
    if (qp->state == IBV_QPS_ERR && context_of(qp->base.context)->driver->lazy_flush)
        move_to_error(qp);
}

struct ibverbs_qp *ibverbs_find_qp(struct ibverbs_context *context, uint32_t qp_num)
{
    uint32_t *key = keymap_find(&context->qps, qp_num);

    return key ? container_of(key, struct ibverbs_qp, base.qp_num) : NULL;
}

int ibverbs_destroy_qp(struct device_qp *base, struct error *error)
{
    struct ibverbs_context *context = context_of(base->context);
    struct ibverbs_qp *qp = qp_of(base);
    int result;

    ibverbs_submit_batch(context);
    result = ibverbs_windows_let_go(qp, error);
    if (result == 0)
        result = ibverbs_object_release(context, &qp->object, error);
    if (result < 0)
        return result;
    keymap_remove(&context->qps, &base->qp_num);
    ibverbs_notebook_clear(context, &qp->notebook);
    ibverbs_object_free(&qp->object);
    return 0;
}
