/* The double's CQs, SRQs and QPs. */
#include "tests/unit/ibverbs/double.h"

#include <stdlib.h>
#include <string.h>

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int vector)
{
    verbs.cq = double_create("create_cq", sizeof(struct ibv_cq_ex));
    if (!verbs.cq)
        return NULL;
    *verbs.cq = (struct ibv_cq){
        .context = context, .channel = channel, .cq_context = cq_context, .cqe = cqe};
    channel->refcnt++;
    return verbs.cq;
}

int ibv_resize_cq(struct ibv_cq *cq, int cqe)
{
    cq->cqe = cqe;
    return double_call("resize_cq");
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct ibv_comp_channel *channel = cq->channel;
    int result = double_destroy("destroy_cq", cq);

    channel->refcnt -= result == 0;
    return result;
}

static int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *completions)
{
    int found = 0;

    while (found < count && verbs.completions_read < verbs.completion_count)
        completions[found++] = verbs.completions[verbs.completions_read++];
    return found;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    return double_call("req_notify_cq");
}

static int next_poll(struct ibv_cq_ex *cq)
{
    struct ibv_wc wc;

    if (poll_cq(NULL, 1, &wc) == 0)
        return ENOENT;
    cq->wr_id = wc.wr_id;
    cq->status = wc.status;
    return 0;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
    double_call("start_poll");
    return next_poll(cq);
}

static void end_poll(struct ibv_cq_ex *cq)
{
    double_call("end_poll");
}

static enum ibv_wc_opcode read_opcode(struct ibv_cq_ex *cq)
{
    return IBV_WC_SEND;
}

static uint32_t read_zero(struct ibv_cq_ex *cq)
{
    return 0;
}

static uint64_t read_timestamp(struct ibv_cq_ex *cq)
{
    return DOUBLE_TIMESTAMP + cq->wr_id;
}

/* As with real providers, a reader that was not asked for stays NULL. */
static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    struct ibv_cq_ex *cq = (struct ibv_cq_ex *)ibv_create_cq(context, (int)attr->cqe,
                                                             attr->cq_context, attr->channel, 0);

    if (!cq)
        return NULL;
    cq->start_poll = start_poll;
    cq->next_poll = next_poll;
    cq->end_poll = end_poll;
    cq->read_opcode = read_opcode;
    cq->read_wc_flags = cq->read_vendor_err = read_zero;
    if (attr->wc_flags & IBV_WC_EX_WITH_QP_NUM)
        cq->read_qp_num = read_zero;
    if (attr->wc_flags & IBV_WC_EX_WITH_BYTE_LEN)
        cq->read_byte_len = read_zero;
    if (attr->wc_flags & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP)
        cq->read_completion_ts = read_timestamp;
    return cq;
}

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
    verbs.srq_attr = *attr;
    verbs.srq = double_create("create_srq", sizeof(*verbs.srq));
    if (verbs.srq)
        *verbs.srq =
            (struct ibv_srq){.context = context, .srq_context = attr->srq_context, .pd = attr->pd};
    return verbs.srq;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
    struct ibv_srq_init_attr_ex extended = {attr->srq_context, attr->attr, .pd = pd};

    return create_srq_ex(pd->context, &extended);
}

static int get_srq_num(struct ibv_srq *srq, uint32_t *number)
{
    *number = DOUBLE_SRQ_NUMBER;
    return double_call("get_srq_num");
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
    return double_call("modify_srq");
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
    return double_call("query_srq");
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    return double_destroy("destroy_srq", srq);
}

static struct ibv_qp *new_qp(const char *call, struct ibv_context *context, struct ibv_pd *pd,
                             enum ibv_qp_type type, uint32_t number)
{
    verbs.qp = double_create(call, sizeof(*verbs.qp));
    if (verbs.qp)
        *verbs.qp =
            (struct ibv_qp){.context = context, .pd = pd, .qp_num = number, .qp_type = type};
    return verbs.qp;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
    verbs.qp_attr = *attr;
    return new_qp("create_qp", context, attr->pd, attr->qp_type, ++verbs.last_number);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    struct ibv_qp_init_attr_ex extended = {
        .send_cq = attr->send_cq,
        .recv_cq = attr->recv_cq,
        .cap = attr->cap,
        .qp_type = attr->qp_type,
        .pd = pd,
    };

    return create_qp_ex(pd->context, &extended);
}

static struct ibv_qp *open_qp(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
    verbs.open_attr = *attr;
    return new_qp("open_qp", context, NULL, attr->qp_type, attr->qp_num);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    int result = double_call("modify_qp");

    if (result == 0 && (mask & IBV_QP_STATE))
        verbs.qp_state = attr->qp_state;
    return result;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init)
{
    attr->qp_state = verbs.qp_state;
    return double_call("query_qp");
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    return double_destroy("destroy_qp", qp);
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return double_call("attach_mcast");
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
    return double_call("detach_mcast");
}

static void record(const struct ibv_send_wr *wr)
{
    struct recorded_work *work;

    if (verbs.work_count == DOUBLE_CAPACITY)
        abort();
    work = &verbs.work[verbs.work_count++];
    work->send = *wr;
    for (int i = 0; i < wr->num_sge; i++)
        work->sges[i] = wr->sg_list[i];
    if ((wr->send_flags & IBV_SEND_INLINE) && wr->num_sge > 0)
        memcpy(work->inline_data, (void *)(uintptr_t)wr->sg_list->addr, wr->sg_list->length);
    if (wr->opcode == IBV_WR_BIND_MW) {
        work->old_rkey = wr->bind_mw.mw->rkey;
        work->has_mr = wr->bind_mw.bind_info.mr != NULL;
    }
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **refused)
{
    double_call("post_send");
    for (; wr; wr = wr->next) {
        if (wr->wr_id == verbs.refused_id && verbs.refusals-- > 0) {
            *refused = wr;
            return EINVAL;
        }
        record(wr);
    }
    return 0;
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
    record(&(struct ibv_send_wr){
        .wr_id = bind->wr_id,
        .opcode = IBV_WR_BIND_MW,
        .send_flags = bind->send_flags,
        .bind_mw = {mw, ibv_inc_rkey(mw->rkey), bind->bind_info},
    });
    mw->rkey = ibv_inc_rkey(mw->rkey);
    return double_call("bind_mw");
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused)
{
    record(
        &(struct ibv_send_wr){.wr_id = wr->wr_id, .sg_list = wr->sg_list, .num_sge = wr->num_sge});
    return double_call("post_recv");
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused)
{
    return post_recv(NULL, wr, refused);
}

void double_set_queue_operations(struct verbs_context *context)
{
    context->create_cq_ex = create_cq_ex;
    context->create_srq_ex = create_srq_ex;
    context->get_srq_num = get_srq_num;
    context->create_qp_ex = create_qp_ex;
    context->open_qp = open_qp;
    context->context.ops.poll_cq = poll_cq;
    context->context.ops.req_notify_cq = req_notify_cq;
    context->context.ops.post_send = post_send;
    context->context.ops.bind_mw = bind_mw;
    context->context.ops.post_recv = post_recv;
    context->context.ops.post_srq_recv = post_srq_recv;
}
