/* Queue pairs. */
#include "client/compat/ibverbs/batch.h"
#include "client/compat/ibverbs/generous.h"
#include "client/compat/ibverbs/operations.h"

#include <string.h>

#define LEAST_INLINE_BYTES 64

static int check_extensions(const struct ibv_qp_init_attr_ex *init)
{
    const uint32_t known = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD |
                           IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    uint32_t mask = init->comp_mask;

    if ((mask & ~known) || ((mask & IBV_QP_INIT_ATTR_CREATE_FLAGS) && init->create_flags))
        return -EOPNOTSUPP;
    if ((mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) &&
        (init->send_ops_flags & ~batch_operations(init->qp_type)))
        return -EOPNOTSUPP;
    return 0;
}

/* Reads only the fields that the type has: programs leave rubbish in the others. */
static struct verbsd_qp_attr describe_qp(const struct ibv_qp_init_attr_ex *init)
{
    struct verbsd_qp_attr attr = {.type = init->qp_type};

    if (init->qp_type == IBV_QPT_XRC_RECV) {
        if (init->comp_mask & IBV_QP_INIT_ATTR_XRCD)
            attr.xrcd = handle_of(xrcd, init->xrcd);
        return attr;
    }
    if (init->comp_mask & IBV_QP_INIT_ATTR_PD)
        attr.pd = handle_of(pd, init->pd);
    attr.sq_sig_all = init->sq_sig_all != 0;
    attr.send_cq = handle_of(cq, init->send_cq);
    attr.cap = init->cap;
    if (init->qp_type != IBV_QPT_XRC_SEND) {
        attr.recv_cq = handle_of(cq, init->recv_cq);
        attr.srq = handle_of(srq, init->srq);
    }
    if (init->qp_type == IBV_QPT_XRC_SEND || attr.srq.id)
        attr.cap.max_recv_wr = attr.cap.max_recv_sge = 0;
    return attr;
}

static struct ibv_qp_cap generous_cap(struct ibv_qp_cap cap, const struct ibv_device_attr *limits)
{
    cap.max_send_wr = generous_depth(cap.max_send_wr, limits->max_qp_wr);
    cap.max_recv_wr = generous_depth(cap.max_recv_wr, limits->max_qp_wr);
    if (cap.max_send_wr) {
        cap.max_send_sge = generous_size(
            cap.max_send_sge, LEAST_INLINE_BYTES / sizeof(struct ibv_sge), limits->max_sge);
        cap.max_inline_data = MAX(cap.max_inline_data, LEAST_INLINE_BYTES);
    }
    if (cap.max_recv_wr)
        cap.max_recv_sge = MAX(cap.max_recv_sge, 1);
    return cap;
}

static int create_generously(struct qp *qp, struct verbsd_qp_attr attr, verbsd_qp *handle)
{
    struct ibv_qp_cap asked = attr.cap;
    int result;

    attr.cap = generous_cap(asked, &qp->object.context->limits);
    result = verbsd_create_qp(qp->object.verbsd, &attr, handle);
    if (may_be_too_generous(result) && memcmp(&attr.cap, &asked, sizeof(asked)) != 0) {
        attr.cap = asked;
        result = verbsd_create_qp(qp->object.verbsd, &attr, handle);
    }
    qp->cap = attr.cap;
    return result;
}

static struct ibv_qp *publish_qp(struct qp *qp, verbsd_qp handle)
{
    qp->ibv.context = &qp->object.context->ibv.context;
    qp->ibv.qp_num = handle.qp_num;
    qp->ibv.state = IBV_QPS_RESET;
    qp->ibv.handle = object_bind(&qp->object, handle.id);
    return &qp->ibv;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init)
{
    int result = check_extensions(init);
    verbsd_qp handle;
    struct qp *qp;

    if (result < 0)
        return as_null(result);
    qp = object_new(context, sizeof(*qp));
    if (!qp)
        return NULL;
    if (init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)
        result = batch_attach(qp);
    if (result >= 0)
        result = create_generously(qp, describe_qp(init), &handle);
    if (result < 0) {
        batch_free(qp->batch);
        return object_refused(&qp->object, result);
    }
    init->cap = qp->cap;
    qp->signals_all = init->sq_sig_all;
    qp->ibv.qp_context = init->qp_context;
    qp->ibv.qp_type = init->qp_type;
    if (init->qp_type != IBV_QPT_XRC_RECV) {
        object_set_domain(&qp->object, init->pd);
        qp->ibv.pd = init->pd;
        qp->ibv.send_cq = init->send_cq;
        qp->ibv.recv_cq = init->recv_cq;
        qp->ibv.srq = init->srq;
    }
    return publish_qp(qp, handle);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    struct ibv_qp_init_attr_ex init = {
        .qp_context = qp_init_attr->qp_context,
        .send_cq = qp_init_attr->send_cq,
        .recv_cq = qp_init_attr->recv_cq,
        .srq = qp_init_attr->srq,
        .cap = qp_init_attr->cap,
        .qp_type = qp_init_attr->qp_type,
        .sq_sig_all = qp_init_attr->sq_sig_all,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = pd,
    };
    struct ibv_qp *qp = create_qp_ex(pd->context, &init);

    qp_init_attr->cap = init.cap;
    return qp;
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
    const uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    verbsd_qp handle;
    struct qp *qp;
    int result;

    if (attr->comp_mask >= IBV_QP_OPEN_ATTR_RESERVED)
        return as_null(-EOPNOTSUPP);
    if ((attr->comp_mask & needed) != needed || attr->qp_type != IBV_QPT_XRC_RECV)
        return as_null(-EINVAL);
    qp = object_new(context, sizeof(*qp));
    if (!qp)
        return NULL;
    result = verbsd_open_qp(qp->object.verbsd, handle_of(xrcd, attr->xrcd), attr->qp_num, &handle);
    if (result < 0)
        return object_refused(&qp->object, result);
    if (attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT)
        qp->ibv.qp_context = attr->qp_context;
    qp->ibv.qp_type = IBV_QPT_XRC_RECV;
    return publish_qp(qp, handle);
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *ibv)
{
    struct qp *qp = wrapper_of(qp, ibv);

    return qp->batch ? &qp->extended : NULL;
}

verbsd_qp verbsd_compat_qp(struct ibv_qp *qp)
{
    return (verbsd_qp){.id = wrapper_of(qp, qp)->object.id, .qp_num = qp->qp_num};
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    int result = verbsd_modify_qp(verbsd_of(qp->context), verbsd_compat_qp(qp), attr, attr_mask);

    if (result >= 0 && (attr_mask & IBV_QP_STATE))
        qp->state = attr->qp_state;
    return as_errno(result);
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask,
                 struct ibv_qp_init_attr *init_attr)
{
    struct ibv_qp_attr whole;
    int result = verbsd_query_qp(verbsd_of(qp->context), verbsd_compat_qp(qp), &whole);

    if (result < 0)
        return as_errno(result);
    /* Older programs have a struct that ends before rate_limit. */
    memcpy(attr, &whole,
           attr_mask & IBV_QP_RATE_LIMIT ? sizeof(whole)
                                         : offsetof(struct ibv_qp_attr, rate_limit));
    if (attr_mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    *init_attr = (struct ibv_qp_init_attr){
        .qp_context = qp->qp_context,
        .send_cq = qp->send_cq,
        .recv_cq = qp->recv_cq,
        .srq = qp->srq,
        .cap = wrapper_of(qp, qp)->cap,
        .qp_type = qp->qp_type,
        .sq_sig_all = wrapper_of(qp, qp)->signals_all,
    };
    return 0;
}

/* 0 promises nothing about the order in which a message's bytes land. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode op, uint32_t flags)
{
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *ibv)
{
    struct qp *qp = wrapper_of(qp, ibv);
    struct batch *batch = qp->batch;
    int error = object_destroy(&qp->object);

    if (!error)
        batch_free(batch);
    return error;
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return as_errno(verbsd_attach_mcast(verbsd_of(qp->context), verbsd_compat_qp(qp), gid, lid));
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return as_errno(verbsd_detach_mcast(verbsd_of(qp->context), verbsd_compat_qp(qp), gid, lid));
}

void qp_install(struct verbs_context *context)
{
    context->create_qp_ex = create_qp_ex;
    context->open_qp = open_qp;
}
