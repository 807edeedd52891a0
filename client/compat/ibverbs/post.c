/* Posting lists of work requests. */
#include "client/compat/ibverbs/bind.h"
#include "client/compat/ibverbs/operations.h"

/* How many requests of a list are translated, on the stack, and posted together. */
#define CHUNK_LENGTH 16

/* Reads only the members of the unions that the opcode and the QP's type select. */
static inline void translate(const struct ibv_qp *qp, const struct ibv_send_wr *from,
                             struct verbsd_send_wr *to, struct verbsd_mw_bind *bind)
{
    *to = (struct verbsd_send_wr){
        .wr_id = from->wr_id,
        .sg_list = from->sg_list,
        .num_sge = from->num_sge,
        .opcode = from->opcode,
        .send_flags = from->send_flags,
    };
    switch (from->opcode) {
    case IBV_WR_SEND_WITH_IMM:
        to->imm_data = from->imm_data;
        break;
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        to->imm_data = from->imm_data;
        __attribute__((fallthrough));
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_READ:
        to->remote_addr = from->wr.rdma.remote_addr;
        to->rkey = from->wr.rdma.rkey;
        break;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        to->remote_addr = from->wr.atomic.remote_addr;
        to->compare_add = from->wr.atomic.compare_add;
        to->swap = from->wr.atomic.swap;
        to->rkey = from->wr.atomic.rkey;
        break;
    case IBV_WR_LOCAL_INV:
        to->num_sge = 0;
        __attribute__((fallthrough));
    case IBV_WR_SEND_WITH_INV:
        to->invalidate_rkey = from->invalidate_rkey;
        break;
    case IBV_WR_BIND_MW:
        *bind = describe_bind(from->bind_mw.mw, &from->bind_mw.bind_info);
        to->bind = bind;
        to->rkey = from->bind_mw.rkey;
        to->num_sge = 0;
        break;
    default:
        break;
    }
    if (qp->qp_type == IBV_QPT_XRC_SEND) {
        to->remote_srqn = from->qp_type.xrc.remote_srqn;
    } else if (qp->qp_type == IBV_QPT_UD &&
               (from->opcode == IBV_WR_SEND || from->opcode == IBV_WR_SEND_WITH_IMM)) {
        to->ah = handle_of(ah, from->wr.ud.ah);
        to->remote_qpn = from->wr.ud.remote_qpn;
        to->remote_qkey = from->wr.ud.remote_qkey;
    }
}

static int post_send(struct ibv_qp *ibv, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
    const struct object *qp = &wrapper_of(qp, ibv)->object;
    struct verbsd_send_wr chunk[CHUNK_LENGTH];
    struct verbsd_mw_bind binds[CHUNK_LENGTH];

    adopt_synchronize();
    while (request) {
        const struct verbsd_send_wr *refused = chunk;
        struct ibv_send_wr *first = request;
        int result;

        for (size_t i = 0; request && i < CHUNK_LENGTH; i++, request = request->next) {
            translate(ibv, request, &chunk[i], &binds[i]);
            if (i > 0)
                chunk[i - 1].next = &chunk[i];
        }
        result = verbsd_post_send(qp->verbsd, (verbsd_qp){qp->id, ibv->qp_num}, chunk, &refused);
        if (result < 0) {
            for (const struct verbsd_send_wr *posted = chunk; first && posted < refused; posted++)
                first = first->next;
            if (bad)
                *bad = first;
            return as_errno(result);
        }
    }
    return 0;
}

static int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *requests, struct ibv_recv_wr **bad)
{
    const struct object *qp = &wrapper_of(qp, ibv)->object;

    adopt_synchronize();
    return as_errno(verbsd_post_recv(qp->verbsd, (verbsd_qp){qp->id, ibv->qp_num}, requests,
                                     (const struct ibv_recv_wr **)bad));
}

static int post_srq_recv(struct ibv_srq *ibv, struct ibv_recv_wr *requests,
                         struct ibv_recv_wr **bad)
{
    const struct object *srq = &wrapper_of(srq, ibv)->object;

    adopt_synchronize();
    return as_errno(verbsd_post_srq_recv(srq->verbsd, (verbsd_srq){.id = srq->id}, requests,
                                         (const struct ibv_recv_wr **)bad));
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *request)
{
    struct verbsd_mw_bind bind = describe_bind(mw, &request->bind_info);
    int result = verbsd_bind_mw(verbsd_of(qp->context), handle_of(qp, qp), &bind, request->wr_id,
                                request->send_flags);

    if (result >= 0)
        mw->rkey = bind.mw.rkey;
    return as_errno(result);
}

void post_install(struct verbs_context *context)
{
    context->context.ops.post_send = post_send;
    context->context.ops.post_recv = post_recv;
    context->context.ops.post_srq_recv = post_srq_recv;
    context->context.ops.bind_mw = bind_mw;
}
