/* Posting work requests. Sends gather in the context's batch and go to the provider as one. */
#include "daemon/device/ibverbs/backend.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Longer entries would set the bit that means "inline" to mlx4 and mlx5. */
#define MAX_SGE_LENGTH 0x7fffffffU
#define MAX_MESSAGE_LENGTH 0x80000000U
#define ATOMIC_SIZE 8

/* Long enough that a message fails on the key and not on the length. */
#define SUBSTITUTE_RECV_LENGTH (1U << 30)

/*
 * Returns the first request that the provider did not queue, or NULL. rxe can fail without naming
 * one, when it has queued them all and the device is gone.
 */
static struct ibv_send_wr *post_chain(struct ibverbs_qp *qp, struct ibv_send_wr *chain, int *result)
{
    struct ibv_send_wr *refused = NULL;

    *result = verbs_status(ibv_post_send(qp->object.qp, chain, &refused));
    return *result < 0 ? refused : NULL;
}

/* The last resort when not even a substitute can be posted: stops the QP from outside. */
static void fail_directly(struct ibverbs_qp *qp, uint64_t wr_id, enum ibv_wc_status status,
                          const char *reason)
{
    qp->bypassed = true;
    if (qp->state == IBV_QPS_ERR) {
        ibverbs_complete_refused(qp, wr_id, IBV_WC_WR_FLUSH_ERR, NULL);
        return;
    }
    ibverbs_qp_fail(qp, reason);
    ibverbs_complete_refused(qp, wr_id, status, reason);
}

/* Posts a substitute in place of a request that the provider refused with `code`. */
static bool replace_refused(struct ibverbs_qp *qp, struct ibv_send_wr *request, int code)
{
    struct ibverbs_context *context = context_of(qp->base.context);
    struct ibverbs_tracked *tracked = ibverbs_untrack(context, request->wr_id);
    enum ibv_wc_status status = IBV_WC_LOC_QP_OP_ERR;
    struct ibv_sge sge;
    struct error why;

    if (tracked) { /* it was a substitute already */
        fail_directly(qp, request->wr_id, tracked->status, tracked->reason);
        free(tracked);
        return false;
    }
    if (work_is(request->opcode, WORK_ATOMIC) &&
        request->wr.atomic.remote_addr % ATOMIC_SIZE != 0) {
        status = IBV_WC_REM_INV_REQ_ERR; /* as the peer would have answered */
        error_format(&why, "the atomic's address %#" PRIx64 " is not a multiple of 8",
                     request->wr.atomic.remote_addr);
    } else {
        ibverbs_explain(qp->base.context->device, code, &why, "take the request");
    }
    if (!ibverbs_substitute_send(qp, request, &sge) || post_chain(qp, request, &code)) {
        fail_directly(qp, request->wr_id, status, why.text);
        return false;
    }
    ibverbs_track(context, &qp->tracker, request->wr_id, status, why.text);
    return true;
}

void ibverbs_submit_batch(struct ibverbs_context *context)
{
    struct ibverbs_batch *batch = &context->batch;
    struct ibverbs_qp *qp = batch->qp;
    struct ibv_send_wr *rest = batch->requests, *refused;
    int code;

    if (batch->request_count == 0)
        return;
    while (rest && (refused = post_chain(qp, rest, &code))) {
        rest = refused->next;
        if (replace_refused(qp, refused, code))
            continue;
        /* The device would complete these ahead of the one that it never saw. */
        for (; rest; rest = rest->next) {
            free(ibverbs_untrack(context, rest->wr_id));
            ibverbs_complete_refused(qp, rest->wr_id, IBV_WC_WR_FLUSH_ERR, NULL);
        }
    }
    batch->request_count = batch->sge_count = batch->inline_length = 0;
    ibverbs_qp_posted(qp);
}

void ibverbs_ring_send(struct device_qp *qp)
{
    ibverbs_submit_batch(context_of(qp->context));
}

/* The next request of the batch, with room for its parts. It counts once it is committed. */
static struct ibv_send_wr *reserve(struct ibverbs_qp *qp, uint64_t wr_id, unsigned sges,
                                   unsigned inline_length)
{
    struct ibverbs_context *context = context_of(qp->base.context);
    struct ibverbs_batch *batch = &context->batch;
    struct ibv_send_wr *request;

    if (batch->qp != qp || batch->request_count == BATCH_REQUESTS ||
        sges > BATCH_SGES - batch->sge_count ||
        inline_length > BATCH_INLINE_BYTES - batch->inline_length)
        ibverbs_submit_batch(context);
    batch->qp = qp;
    request = &batch->requests[batch->request_count];
    *request = (struct ibv_send_wr){.wr_id = wr_id, .sg_list = &batch->sges[batch->sge_count]};
    return request;
}

static void commit(struct ibverbs_batch *batch, struct ibv_send_wr *request)
{
    if (batch->request_count++ > 0)
        request[-1].next = request;
    batch->sge_count += (unsigned)request->num_sge;
}

int ibverbs_post_failure(struct device_qp *base, uint64_t wr_id, enum ibv_wc_status status,
                         const char *reason)
{
    struct ibverbs_context *context = context_of(base->context);
    struct ibverbs_qp *qp = qp_of(base);
    struct ibv_send_wr *request = reserve(qp, wr_id, 1, 0);

    if (!qp->bypassed && ibverbs_substitute_send(qp, request, request->sg_list)) {
        commit(&context->batch, request);
        ibverbs_track(context, &qp->tracker, wr_id, status, reason);
    } else {
        ibverbs_submit_batch(context);
        fail_directly(qp, wr_id, status, reason);
    }
    return 0;
}

/* Fills in the opcode and what goes with it. False for one that is not offered on this QP. */
static bool set_operation(struct ibv_send_wr *request, enum ibv_qp_type type,
                          const struct device_send_wr *wr)
{
    if (!work_is(wr->opcode, work_transport(type)) || (type == IBV_QPT_UD && !wr->ud.ah))
        return false;
    request->opcode = wr->opcode;
    request->send_flags = wr->flags;
    request->imm_data = wr->immediate;
    if (type == IBV_QPT_XRC_SEND)
        request->qp_type.xrc.remote_srqn = wr->remote_srqn;
    if (type == IBV_QPT_UD) {
        request->wr.ud.ah = ah_of(wr->ud.ah)->object.ah;
        request->wr.ud.remote_qpn = wr->ud.remote_qpn;
        request->wr.ud.remote_qkey = wr->ud.remote_qkey;
    } else if (work_is(wr->opcode, WORK_ATOMIC)) {
        request->wr.atomic.remote_addr = wr->remote.remote_addr;
        request->wr.atomic.rkey = wr->remote.rkey;
        request->wr.atomic.compare_add = wr->remote.compare_add;
        request->wr.atomic.swap = wr->remote.swap;
    } else if (work_opcode(wr->opcode).right) {
        request->wr.rdma.remote_addr = wr->remote.remote_addr;
        request->wr.rdma.rkey = wr->remote.rkey;
    }
    return true;
}

static void set_inline_data(struct ibverbs_batch *batch, struct ibv_send_wr *request,
                            const struct device_send_wr *wr)
{
    unsigned char *copy = &batch->inline_data[batch->inline_length];

    if (wr->inline_length == 0)
        return;
    memcpy(copy, wr->inline_data, wr->inline_length);
    batch->inline_length += wr->inline_length;
    request->sg_list[0] = (struct ibv_sge){.addr = (uintptr_t)copy, .length = wr->inline_length};
    request->num_sge = 1;
}

static int check_length(const struct ibv_send_wr *request, struct error *why)
{
    uint64_t total = 0;

    for (int i = 0; i < request->num_sge; i++) {
        if (request->sg_list[i].length > MAX_SGE_LENGTH)
            return refuse(why, EMSGSIZE, "an SGE of %u bytes is above the limit of %u",
                          request->sg_list[i].length, MAX_SGE_LENGTH);
        total += request->sg_list[i].length;
    }
    if (total > MAX_MESSAGE_LENGTH)
        return refuse(why, EMSGSIZE, "a message of %" PRIu64 " bytes is above the limit of %u",
                      total, MAX_MESSAGE_LENGTH);
    if (work_is(request->opcode, WORK_ATOMIC) && total != ATOMIC_SIZE)
        return refuse(why, EMSGSIZE, "an atomic needs 8 bytes for its result, not %" PRIu64, total);
    return 0;
}

static enum ibv_wc_status queue_transfer(struct ibverbs_qp *qp, const struct device_send_wr *wr,
                                         struct error *why)
{
    struct ibverbs_context *context = context_of(qp->base.context);
    bool is_inline = wr->flags & IBV_SEND_INLINE;
    bool written = work_is(wr->opcode, WORK_READS);
    struct ibv_send_wr *request = is_inline ? reserve(qp, wr->wr_id, 1, wr->inline_length)
                                            : reserve(qp, wr->wr_id, wr->num_sge, 0);

    if ((wr->flags & ~WORK_FLAGS) || (is_inline && written) ||
        !set_operation(request, qp->object.qp->qp_type, wr)) {
        error_format(why, "opcode %d with flags %#x is not offered on this QP", (int)wr->opcode,
                     wr->flags);
        return IBV_WC_LOC_QP_OP_ERR;
    }
    if (is_inline) {
        set_inline_data(&context->batch, request, wr);
    } else {
        request->num_sge = ibverbs_check_sges(context, qp->object.qp->pd, wr->sg_list, wr->num_sge,
                                              written, request->sg_list, why);
        if (request->num_sge < 0)
            return IBV_WC_LOC_PROT_ERR;
        if (check_length(request, why) < 0)
            return IBV_WC_LOC_LEN_ERR;
    }
    commit(&context->batch, request);
    return IBV_WC_SUCCESS;
}

int ibverbs_post_send(struct device_qp *base, const struct device_send_wr *wr, struct error *error)
{
    struct ibverbs_qp *qp = qp_of(base);
    enum ibv_wc_status status;
    struct error why;

    if (qp->bypassed)
        return ibverbs_post_failure(base, wr->wr_id, IBV_WC_WR_FLUSH_ERR, NULL);
    if (work_is(wr->opcode, WORK_LOCAL) && qp->object.qp->qp_type != IBV_QPT_UD) {
        /* Providers read a window's key while posting, and the next request may change it. */
        ibverbs_ring_send(base);
        status = ibverbs_post_window_work(qp, wr, &why);
        ibverbs_qp_posted(qp);
    } else {
        status = queue_transfer(qp, wr, &why);
    }
    return status == IBV_WC_SUCCESS ? 0 : ibverbs_post_failure(base, wr->wr_id, status, why.text);
}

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

/* To `queue`, which is a QP or an SRQ. */
static int post_receive(struct ibverbs_context *context, const struct ibverbs_object *queue,
                        struct ibverbs_tracker *tracker, const struct device_recv_wr *wr,
                        struct error *error)
{
    bool shared = queue->kind == KIND_SRQ;
    struct ibv_sge sges[BATCH_SGES];
    struct ibv_recv_wr request = {.wr_id = wr->wr_id, .sg_list = sges, .num_sge = 1}, *refused;
    struct error why;
    int count = ibverbs_check_sges(context, shared ? queue->srq->pd : queue->qp->pd, wr->sg_list,
                                   wr->num_sge, true, sges, &why);
    int result;

    if (count < 0)
        sges[0] = ibverbs_substitute_sge(context, SUBSTITUTE_RECV_LENGTH);
    else
        request.num_sge = trim(sges, count);
    result = verbs_status(shared ? ibv_post_srq_recv(queue->srq, &request, &refused)
                                 : ibv_post_recv(queue->qp, &request, &refused));
    if (result == 0 && count < 0)
        ibverbs_track(context, tracker, wr->wr_id, IBV_WC_LOC_PROT_ERR, why.text);
    return ibverbs_explain(context->base.device, result, error, "post the receive");
}

int ibverbs_post_recv(struct device_qp *base, const struct device_recv_wr *wr, struct error *error)
{
    struct ibverbs_context *context = context_of(base->context);
    struct ibverbs_qp *qp = qp_of(base);
    int result = post_receive(context, &qp->object, &qp->tracker, wr, error);

    if (result == 0 && context->driver->lazy_flush) {
        ibverbs_qp_posted(qp);
        /* Had the QP stopped with receives outstanding, their flushes would tell. */
        if (qp->receives++ == 0 && qp->state != IBV_QPS_INIT)
            ibverbs_qp_check_state(qp, UNEXPLAINED_STOP);
    }
    return result;
}

int ibverbs_post_srq_recv(struct device_srq *base, const struct device_recv_wr *wr,
                          struct error *error)
{
    struct ibverbs_srq *srq = srq_of(base);

    return post_receive(context_of(base->context), &srq->object, &srq->tracker, wr, error);
}
