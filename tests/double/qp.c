/* The card's QPs and SRQs. Any change of state is accepted. */
#include "tests/double/card.h"

#include <stdlib.h>

struct keymap card_qps;

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
    struct card_srq *srq = card_create("create_srq", sizeof(*srq));

    if (!srq)
        return NULL;
    srq->verbs.context = context;
    srq->verbs.srq_context = attr->srq_context;
    srq->verbs.pd = attr->pd;
    srq->attr = attr->attr;
    srq->number = card_new_number();
    list_init(&srq->receives);
    return &srq->verbs;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    return create_srq_ex(pd->context,
                         &(struct ibv_srq_init_attr_ex){attr->srq_context, attr->attr, .pd = pd});
}

static int get_srq_num(struct ibv_srq *srq, uint32_t *number)
{
    *number = ((struct card_srq *)srq)->number;
    return 0;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
    ((struct card_srq *)srq)->attr.srq_limit = attr->srq_limit;
    return card_call("modify_srq");
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
    *attr = ((struct card_srq *)srq)->attr;
    return card_call("query_srq");
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    int result = card_call("destroy_srq");

    CARD_LOCKED;
    if (result == 0) {
        card_free_work(&((struct card_srq *)srq)->receives);
        free(srq);
    }
    return result;
}

static struct card_qp *new_qp(const char *call, struct ibv_qp verbs)
{
    struct card_qp *qp = card_create(call, sizeof(*qp));

    if (!qp)
        return NULL;
    qp->verbs = verbs;
    list_init(&qp->sends);
    list_init(&qp->receives);
    return qp;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
    struct card_qp *qp = new_qp("create_qp", (struct ibv_qp){
                                                 .context = context,
                                                 .qp_context = attr->qp_context,
                                                 .pd = attr->pd,
                                                 .send_cq = attr->send_cq,
                                                 .recv_cq = attr->recv_cq,
                                                 .srq = attr->srq,
                                                 .qp_num = card_new_number(),
                                                 .qp_type = attr->qp_type,
                                             });

    if (!qp)
        return NULL;
    qp->attr.cap = attr->cap;

    CARD_LOCKED;
    if (!attr->send_cq || keymap_insert(&card_qps, &qp->verbs.qp_num) == 0)
        return &qp->verbs;
    free(qp);
    return NULL;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    return create_qp_ex(
        pd->context, &(struct ibv_qp_init_attr_ex){attr->qp_context, attr->send_cq, attr->recv_cq,
                                                   attr->srq, attr->cap, attr->qp_type, .pd = pd});
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
    return (struct ibv_qp *)new_qp("open_qp", (struct ibv_qp){.context = context,
                                                              .qp_context = attr->qp_context,
                                                              .qp_num = attr->qp_num,
                                                              .qp_type = attr->qp_type});
}

static void reset(struct card_qp *qp)
{
    list_remove(&qp->waiting_link);
    card_free_work(&qp->sends);
    card_free_work(&qp->receives);
    card_discard_completions(qp->verbs.send_cq, qp->verbs.qp_num);
    card_discard_completions(qp->verbs.recv_cq, qp->verbs.qp_num);
}

int ibv_modify_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attr, int mask)
{
    struct card_qp *qp = (struct card_qp *)verbs;
    int result = card_call("modify_qp");

    if (result != 0)
        return result;

    CARD_LOCKED;
    if (mask & IBV_QP_DEST_QPN)
        qp->attr.dest_qp_num = attr->dest_qp_num;
    if (mask & IBV_QP_AV)
        qp->attr.ah_attr = attr->ah_attr;
    if (mask & IBV_QP_PORT)
        qp->attr.port_num = attr->port_num;
    if (mask & IBV_QP_STATE)
        qp->attr.qp_state = attr->qp_state;
    if (qp->attr.qp_state == IBV_QPS_RESET)
        reset(qp);
    if (qp->attr.qp_state == IBV_QPS_ERR)
        card_flush(qp);
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init)
{
    int result = card_call("query_qp");

    CARD_LOCKED;
    if (result == 0)
        *attr = ((struct card_qp *)qp)->attr;
    return result;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    int result = card_call("destroy_qp");

    if (result != 0)
        return result;

    CARD_LOCKED;
    reset((struct card_qp *)qp);
    if (qp->send_cq)
        keymap_remove(&card_qps, &qp->qp_num);
    free(qp);
    return 0;
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return card_call("attach_mcast");
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return card_call("detach_mcast");
}

void card_set_qp_operations(struct verbs_context *context)
{
    context->create_srq_ex = create_srq_ex;
    context->get_srq_num = get_srq_num;
    context->create_qp_ex = create_qp_ex;
    context->open_qp = open_qp;
}
