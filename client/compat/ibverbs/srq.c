/* Shared receive queues. */
#include "client/compat/ibverbs/generous.h"
#include "client/compat/ibverbs/operations.h"

static int describe_srq(const struct ibv_srq_init_attr_ex *init, struct verbsd_srq_attr *attr)
{
    const uint32_t xrc_mask = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    enum ibv_srq_type type =
        init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE ? init->srq_type : IBV_SRQT_BASIC;

    if (init->comp_mask >= IBV_SRQ_INIT_ATTR_TM || type > IBV_SRQT_XRC)
        return -EOPNOTSUPP;
    if (!(init->comp_mask & IBV_SRQ_INIT_ATTR_PD))
        return -EINVAL;
    if (type == IBV_SRQT_XRC) {
        if ((init->comp_mask & xrc_mask) != xrc_mask || !init->xrcd)
            return -EINVAL;
        attr->xrcd = handle_of(xrcd, init->xrcd);
        attr->cq = handle_of(cq, init->cq);
    }
    return 0;
}

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *init)
{
    struct verbsd_srq_attr attr = {
        .max_wr = generous_depth(init->attr.max_wr, context_of(context)->limits.max_srq_wr),
        .max_sge = MAX(init->attr.max_sge, 1),
    };
    int result = describe_srq(init, &attr);
    verbsd_srq handle;
    struct srq *srq;

    if (result < 0)
        return as_null(result);
    srq = object_new(context, sizeof(*srq));
    if (!srq)
        return NULL;
    result = verbsd_create_srq(srq->object.verbsd, handle_of(pd, init->pd), &attr, &handle);
    if (may_be_too_generous(result) && attr.max_wr != init->attr.max_wr) {
        attr.max_wr = init->attr.max_wr;
        result = verbsd_create_srq(srq->object.verbsd, handle_of(pd, init->pd), &attr, &handle);
    }
    if (result < 0)
        return object_refused(&srq->object, result);

    srq->is_xrc = attr.xrcd.id != 0;
    srq->number = handle.srq_num;
    srq->ibv.context = context;
    srq->ibv.srq_context = init->srq_context;
    srq->ibv.pd = init->pd;
    srq->ibv.handle = object_bind(&srq->object, handle.id);
    object_set_domain(&srq->object, init->pd);
    init->attr.max_wr = attr.max_wr;
    init->attr.max_sge = attr.max_sge;
    return &srq->ibv;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
    struct ibv_srq_init_attr_ex init = {
        .srq_context = srq_init_attr->srq_context,
        .attr = srq_init_attr->attr,
        .comp_mask = IBV_SRQ_INIT_ATTR_PD,
        .pd = pd,
    };
    struct ibv_srq *srq = create_srq_ex(pd->context, &init);

    srq_init_attr->attr = init.attr;
    return srq;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr, int srq_attr_mask)
{
    if (srq_attr_mask & ~IBV_SRQ_LIMIT)
        return as_errno(-EOPNOTSUPP);
    if (!srq_attr_mask)
        return 0;
    return as_errno(
        verbsd_set_srq_limit(verbsd_of(srq->context), handle_of(srq, srq), srq_attr->srq_limit));
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *srq_attr)
{
    return as_errno(verbsd_query_srq(verbsd_of(srq->context), handle_of(srq, srq), srq_attr));
}

static int get_srq_num(struct ibv_srq *ibv, uint32_t *number)
{
    const struct srq *srq = wrapper_of(srq, ibv);

    if (!srq->is_xrc)
        return as_errno(-EOPNOTSUPP);
    *number = srq->number;
    return 0;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    return object_destroy(&wrapper_of(srq, srq)->object);
}

void srq_install(struct verbs_context *context)
{
    context->create_srq_ex = create_srq_ex;
    context->get_srq_num = get_srq_num;
}
