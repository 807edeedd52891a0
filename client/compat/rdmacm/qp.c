/* An id's QP and SRQ, and the CQs that are made for them. */
#include "client/compat/rdmacm/id.h"

#include <rdma/rdma_verbs.h>
#include <string.h>

int rdma_init_qp_attr(struct rdma_cm_id *rdma, struct ibv_qp_attr *qp_attr, int *qp_attr_mask)
{
    struct id *id = id_of(rdma);

    return as_minus_one(verbsd_cm_init_qp_attr(id->verbsd, id->handle, qp_attr->qp_state, qp_attr,
                                               (unsigned *)qp_attr_mask));
}

/* Makes the id's own CQ for one queue, if the program gave none and the queue has any depth. */
static int provide_cq(struct rdma_cm_id *id, uint32_t depth, struct ibv_cq **wanted,
                      struct ibv_cq **own, struct ibv_comp_channel **channel)
{
    if (*wanted)
        return *own && *own != *wanted ? -EINVAL : 0;
    if (!*own && depth) {
        *channel = ibv_create_comp_channel(id->verbs);
        *own = *channel ? ibv_create_cq(id->verbs, (int)depth, id, *channel, 0) : NULL;
        if (!*own)
            return -errno;
    }
    *wanted = *own;
    return 0;
}

/* A program may have put one CQ or channel of its own in both places. */
static void destroy_cqs(struct rdma_cm_id *id)
{
    if (id->send_cq && id->send_cq != id->recv_cq)
        ibv_destroy_cq(id->send_cq);
    if (id->recv_cq)
        ibv_destroy_cq(id->recv_cq);
    if (id->send_cq_channel && id->send_cq_channel != id->recv_cq_channel)
        ibv_destroy_comp_channel(id->send_cq_channel);
    if (id->recv_cq_channel)
        ibv_destroy_comp_channel(id->recv_cq_channel);
    id->send_cq = id->recv_cq = NULL;
    id->send_cq_channel = id->recv_cq_channel = NULL;
}

static int create_qp(struct id *id, struct ibv_qp_init_attr_ex *attr)
{
    struct ibv_qp *qp = ibv_create_qp_ex(id->rdma.verbs, attr);
    int result;

    if (!qp)
        return -errno;
    result = id_init_qp(id, qp);
    if (result < 0) {
        ibv_destroy_qp(qp);
        return result;
    }
    id->rdma.qp = qp;
    id->rdma.pd = qp->pd;
    return 0;
}

int rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *qp_init_attr)
{
    /* A copy, so that a failure leaves the program no pointer to a destroyed CQ. */
    struct ibv_qp_init_attr_ex attr = *qp_init_attr;
    int error;

    if (!(attr.comp_mask & IBV_QP_INIT_ATTR_PD) || !attr.pd)
        attr.pd = id->pd;
    attr.comp_mask |= IBV_QP_INIT_ATTR_PD;
    attr.srq = attr.srq ?: id->srq;
    if (id->qp || !id->verbs || attr.pd->context != id->verbs)
        return as_minus_one(-EINVAL);
    error = as_errno(
        provide_cq(id, attr.cap.max_recv_wr, &attr.recv_cq, &id->recv_cq, &id->recv_cq_channel)
            ?: provide_cq(id, attr.cap.max_send_wr, &attr.send_cq, &id->send_cq,
                          &id->send_cq_channel)
            ?: create_qp(id_of(id), &attr));
    if (error)
        destroy_cqs(id);
    else
        *qp_init_attr = attr;
    return as_minus_one(-error);
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    /* It begins with the fields of the plain one, but for the padding at the end of that. */
    const size_t shared = offsetof(struct ibv_qp_init_attr_ex, comp_mask);
    struct ibv_qp_init_attr_ex attr = {.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd};

    memcpy(&attr, qp_init_attr, shared);
    if (rdma_create_qp_ex(id, &attr) < 0)
        return -1;
    memcpy(qp_init_attr, &attr, shared);
    return 0;
}

void rdma_destroy_qp(struct rdma_cm_id *id)
{
    if (id->qp)
        ibv_destroy_qp(id->qp);
    id->qp = NULL;
    destroy_cqs(id);
}

int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attr)
{
    struct ibv_srq *srq;

    if (!id->verbs || !(attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE))
        return as_minus_one(-EINVAL);
    /* XRC goes with RDMA_PS_IB. */
    if (attr->srq_type != IBV_SRQT_BASIC)
        return as_minus_one(-EOPNOTSUPP);
    if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_PD) || !attr->pd)
        attr->pd = id->pd;
    attr->comp_mask |= IBV_SRQ_INIT_ATTR_PD;
    srq = ibv_create_srq_ex(id->verbs, attr);
    if (!srq)
        return -1;
    id->srq = srq;
    return 0;
}

int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    struct ibv_srq_init_attr_ex extended = {
        .srq_context = attr->srq_context,
        .attr = attr->attr,
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
        .srq_type = IBV_SRQT_BASIC,
        .pd = pd,
    };
    int result = rdma_create_srq_ex(id, &extended);

    attr->attr = extended.attr;
    return result;
}

void rdma_destroy_srq(struct rdma_cm_id *id)
{
    if (id->srq)
        ibv_destroy_srq(id->srq);
    id->srq = NULL;
}
