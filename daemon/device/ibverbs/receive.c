/* Posting receives. */
#include "daemon/device/ibverbs/backend.h"

/* Long enough that a message fails on the key and not on the length. */
#define DECOY_LENGTH (1U << 30)

struct receive {
    struct ibv_recv_wr request;
    struct ibv_sge sges[BATCH_SGES];
    bool is_decoy;
    struct error why;
};

/* A buffer may be longer than any message, but providers add up lengths in 31 bits. */
static int trim(struct ibv_sge *sges, int count)
{
    uint32_t room = MAX_SGE_LENGTH;
    int kept;

    for (kept = 0; kept < count && room > 0; kept++) {
        sges[kept].length = MIN(sges[kept].length, room);
        room -= sges[kept].length;
    }
    return kept;
}

static void build(struct receive *receive, struct ibverbs_context *context, const struct ibv_pd *pd,
                  const struct device_recv_wr *wr)
{
    int count = ibverbs_check_sges(context, pd, wr->sg_list, wr->num_sge, true, receive->sges,
                                   &receive->why);

    receive->is_decoy = count < 0;
    if (receive->is_decoy)
        receive->sges[0] = ibverbs_decoy_sge(context, DECOY_LENGTH);
    receive->request = (struct ibv_recv_wr){
        .wr_id = wr->wr_id,
        .sg_list = receive->sges,
        .num_sge = receive->is_decoy ? 1 : trim(receive->sges, count),
    };
}

static int finish(const struct receive *receive, struct ibverbs_context *context,
                  struct ibverbs_notebook *notebook, int result, struct error *error)
{
    if (result == 0 && receive->is_decoy)
        ibverbs_note_failure(context, notebook, receive->request.wr_id, IBV_WC_LOC_PROT_ERR,
                             receive->why.text);
    return ibverbs_explain(context->base.device, result, error, "post the receive");
}

int ibverbs_post_recv(struct device_qp *base, const struct device_recv_wr *wr, struct error *error)
{
    struct ibverbs_context *context = context_of(base->context);
    struct ibverbs_qp *qp = qp_of(base);
    struct ibv_recv_wr *refused;
    struct receive receive;
    int result;

    build(&receive, context, qp->object.qp->pd, wr);
    result = verbs_status(ibv_post_recv(qp->object.qp, &receive.request, &refused));
    if (result == 0 && context->driver->lazy_flush) {
        ibverbs_qp_posted(qp);
        /* Had the QP stopped with receives outstanding, their flushes would tell. */
        if (qp->receives++ == 0 && qp->state != IBV_QPS_INIT)
            ibverbs_qp_check_state(qp, UNEXPLAINED_STOP);
    }
    return finish(&receive, context, &qp->notebook, result, error);
}

int ibverbs_post_srq_recv(struct device_srq *base, const struct device_recv_wr *wr,
                          struct error *error)
{
    struct ibverbs_context *context = context_of(base->context);
    struct ibverbs_srq *srq = srq_of(base);
    struct ibv_recv_wr *refused;
    struct receive receive;
    int result;

    build(&receive, context, srq->object.srq->pd, wr);
    result = verbs_status(ibv_post_srq_recv(srq->object.srq, &receive.request, &refused));
    return finish(&receive, context, &srq->notebook, result, error);
}
