/* Creating, modifying and destroying queue pairs and shared receive queues. */
#include "daemon/device/ibverbs/backend.h"
#include "proto/names.h"

#include <stdlib.h>

#define CONTROLLED_QKEY 0x80000000U

static int check_creation(const struct ibverbs_context *context, const struct device_qp_attr *attr,
                          struct error *error)
{
    const struct ibv_device_attr *most = &context->attributes.orig_attr;
    const struct ibv_qp_cap *cap = &attr->cap;
    const char *name = context->base.device->name;
    bool xrc = attr->type == IBV_QPT_XRC_SEND || attr->type == IBV_QPT_XRC_RECV;
    uint32_t requests = MAX(cap->max_send_wr, attr->srq ? 0 : cap->max_recv_wr);
    uint32_t sges = MAX(cap->max_send_sge, attr->srq ? 0 : cap->max_recv_sge);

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
    /* A substitute has one SGE. */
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
    list_init(&qp->tracker.requests);
    list_init(&qp->windows);
    ibverbs_object_add(context, &qp->object, KIND_QP);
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
                               qp_state_name(from), qp_state_name(to), mask);
    }
    if (!(mask & IBV_QP_STATE))
        return 0;
    qp->state = to;
    if (to == IBV_QPS_RESET) {
        qp->receives = 0;
        qp->bypassed = false;
        ibverbs_windows_assume_bound(qp);
        ibverbs_tracker_clear(context, &qp->tracker);
    }
    return 0;
}

int ibverbs_destroy_qp(struct device_qp *base, struct error *error)
{
    struct ibverbs_context *context = context_of(base->context);
    struct ibverbs_qp *qp = qp_of(base);
    int result;

    ibverbs_submit_batch(context);
    result = ibverbs_windows_detach(qp, error);
    if (result == 0)
        result = ibverbs_object_release(context, &qp->object, error);
    if (result < 0)
        return result;
    keymap_remove(&context->qps, &base->qp_num);
    ibverbs_tracker_clear(context, &qp->tracker);
    ibverbs_object_free(&qp->object);
    return 0;
}

static int create_verbs_srq(struct ibverbs_srq *srq, const struct device_srq_attr *attr)
{
    struct ibv_pd *pd = pd_of(attr->pd)->object.pd;
    struct ibv_srq_init_attr plain = {.srq_context = srq, .attr = attr->limits};
    struct ibv_srq_init_attr_ex xrc;
    int result;

    plain.attr.max_sge = MAX(plain.attr.max_sge, 1); /* a substitute has one */
    if (!attr->xrcd)
        return verbs_create(srq->object.srq, ibv_create_srq(pd, &plain));

    xrc = (struct ibv_srq_init_attr_ex){
        .srq_context = srq,
        .attr = plain.attr,
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
                     IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC,
        .pd = pd,
        .xrcd = xrcd_of(attr->xrcd)->object.xrcd,
        .cq = cq_of(attr->cq)->object.cq,
    };
    result = verbs_create(srq->object.srq, ibv_create_srq_ex(pd->context, &xrc));
    if (result < 0)
        return result;
    result = verbs_status(ibv_get_srq_num(srq->object.srq, &srq->base.srq_num));
    if (result < 0)
        ibv_destroy_srq(srq->object.srq);
    return result;
}

int ibverbs_create_srq(const struct device_srq_attr *attr, void *user, struct device_srq **made,
                       struct error *error)
{
    struct device_context *base = attr->pd->context;
    const struct ibv_device_attr *most = &context_of(base)->attributes.orig_attr;
    struct ibverbs_srq *srq;
    int result;

    if (attr->limits.max_wr < 1 || attr->limits.max_wr > (uint32_t)most->max_srq_wr ||
        attr->limits.max_sge > (uint32_t)most->max_srq_sge)
        return refuse(error, EINVAL,
                      "an SRQ on %s has 1 to %d requests of up to %d SGEs, not %u of %u",
                      base->device->name, most->max_srq_wr, most->max_srq_sge, attr->limits.max_wr,
                      attr->limits.max_sge);
    srq = calloc(1, sizeof(*srq));
    if (!srq)
        return refuse_no_memory(error);
    srq->base = (struct device_srq){.context = base, .user = user};
    result = create_verbs_srq(srq, attr);
    if (result < 0) {
        free(srq);
        return ibverbs_explain(base->device, result, error, "create an SRQ of %u requests",
                               attr->limits.max_wr);
    }
    list_init(&srq->tracker.requests);
    ibverbs_object_add(context_of(base), &srq->object, KIND_SRQ);
    *made = &srq->base;
    return 0;
}

int ibverbs_set_srq_limit(struct device_srq *srq, uint32_t limit, struct error *error)
{
    struct ibv_srq_attr attr = {.srq_limit = limit};
    int result = verbs_status(ibv_modify_srq(srq_of(srq)->object.srq, &attr, IBV_SRQ_LIMIT));

    return ibverbs_explain(srq->context->device, result, error, "set the SRQ's limit to %u", limit);
}

int ibverbs_query_srq(struct device_srq *srq, struct ibv_srq_attr *attr, struct error *error)
{
    int result = verbs_status(ibv_query_srq(srq_of(srq)->object.srq, attr));

    return ibverbs_explain(srq->context->device, result, error, "query the SRQ");
}

int ibverbs_destroy_srq(struct device_srq *base, struct error *error)
{
    struct ibverbs_context *context = context_of(base->context);
    struct ibverbs_srq *srq = srq_of(base);
    int result = ibverbs_object_release(context, &srq->object, error);

    if (result < 0)
        return result;
    ibverbs_tracker_clear(context, &srq->tracker);
    ibverbs_object_free(&srq->object);
    return 0;
}
