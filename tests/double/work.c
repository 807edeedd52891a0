/*
 * Carries out work as it is posted. An RC send waits for a receive for ever. Binds and
 * invalidations succeed and do nothing, and nothing arrives through XRC or multicast.
 */
#include "tests/double/card.h"

#include <stdlib.h>
#include <string.h>

#define VENDOR_ERROR 0x51
#define NO_RECEIVE IBV_WC_RNR_RETRY_EXC_ERR

static struct list waiting = LIST_INITIALIZER(waiting);

static struct card_work *first(struct list *queue)
{
    return list_is_empty(queue) ? NULL : container_of(queue->next, struct card_work, link);
}

void card_free_work(struct list *queue)
{
    while (!list_is_empty(queue))
        free(container_of(list_shift(queue), struct card_work, link));
}

static void finish(struct card_qp *qp, struct ibv_cq *cq, struct card_work *work,
                   enum ibv_wc_status status)
{
    list_remove(&work->link);
    work->wc.wr_id = work->wr.wr_id;
    work->wc.status = status;
    work->wc.vendor_err = VENDOR_ERROR;
    work->wc.qp_num = qp->verbs.qp_num;
    if (status != IBV_WC_SUCCESS || (work->wr.send_flags & IBV_SEND_SIGNALED))
        card_complete(cq, work);
    else
        free(work);
}

void card_flush(struct card_qp *qp)
{
    qp->attr.qp_state = IBV_QPS_ERR;
    list_for_each_safe (work, &qp->sends, struct card_work, link)
        finish(qp, qp->verbs.send_cq, work, IBV_WC_WR_FLUSH_ERR);
    list_for_each_safe (work, &qp->receives, struct card_work, link)
        finish(qp, qp->verbs.recv_cq, work, IBV_WC_WR_FLUSH_ERR);
}

/* Turns an iova into an address of this process. */
static bool translate(struct ibv_sge *sge, const struct ibv_pd *pd, unsigned access)
{
    uint32_t *key = keymap_find(&card_regions, sge->lkey);
    struct card_mr *mr = key ? container_of(key, struct card_mr, verbs.lkey) : NULL;

    if (!mr || mr->verbs.pd != pd || (access & ~mr->access) || sge->addr < mr->iova ||
        !range_fits(sge->addr - mr->iova, sge->length, mr->verbs.length))
        return sge->length == 0;
    sge->addr += (uintptr_t)mr->verbs.addr - mr->iova;
    return true;
}

struct span {
    struct ibv_sge sges[CARD_MAX_SGE];
    int count;
    uint64_t length;
};

static bool find_span(struct span *span, const struct card_work *work, const struct ibv_pd *pd)
{
    *span = (struct span){.count = work->wr.num_sge};
    for (int i = 0; i < span->count; i++) {
        span->sges[i] = work->sges[i];
        span->length += work->sges[i].length;
        if (!(work->wr.send_flags & IBV_SEND_INLINE) && !translate(&span->sges[i], pd, 0))
            return false;
    }
    return true;
}

/* Uses up both spans. Without `from`, it skips. */
static void copy(struct span *to, struct span *from, uint64_t length)
{
    for (struct ibv_sge *out = to->sges, *in = from ? from->sges : NULL; length > 0;) {
        uint32_t part = (uint32_t)MIN(length, out->length);

        if (in) {
            part = MIN(part, in->length);
            if (part > 0)
                memmove((void *)(uintptr_t)out->addr, (void *)(uintptr_t)in->addr, part);
            in->addr += part;
            in->length -= part;
            in += in->length == 0;
        }
        out->addr += part;
        out->length -= part;
        out += out->length == 0;
        length -= part;
    }
}

static enum ibv_wc_status access_memory(const struct ibv_send_wr *wr, struct span *local,
                                        const struct card_qp *peer, unsigned access)
{
    bool atomic = access == IBV_ACCESS_REMOTE_ATOMIC;
    struct span remote = {.sges = {{wr->wr.rdma.remote_addr, (uint32_t)local->length,
                                    atomic ? wr->wr.atomic.rkey : wr->wr.rdma.rkey}}};
    uint64_t value;
    void *target;

    if (!translate(remote.sges, peer->verbs.pd, access))
        return IBV_WC_REM_ACCESS_ERR;
    target = (void *)(uintptr_t)remote.sges[0].addr;
    if (access == IBV_ACCESS_REMOTE_WRITE)
        copy(&remote, local, local->length);
    else
        copy(local, &remote, local->length);
    if (!atomic)
        return IBV_WC_SUCCESS;
    memcpy(&value, target, sizeof(value));
    if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        value += wr->wr.atomic.compare_add;
    else if (value == wr->wr.atomic.compare_add)
        value = wr->wr.atomic.swap;
    memcpy(target, &value, sizeof(value));
    return IBV_WC_SUCCESS;
}

static enum ibv_wc_status deliver(const struct card_qp *qp, struct card_work *work,
                                  struct span *local, struct card_qp *peer)
{
    struct card_srq *srq = (struct card_srq *)peer->verbs.srq;
    struct card_work *receive = first(srq ? &srq->receives : &peer->receives);
    uint64_t header = qp->verbs.qp_type == IBV_QPT_UD ? sizeof(struct ibv_grh) : 0;
    bool writes = work->wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    enum ibv_wc_status status = IBV_WC_SUCCESS;
    struct span room;

    if (!receive)
        return NO_RECEIVE;
    if (writes) {
        status = access_memory(&work->wr, local, peer, IBV_ACCESS_REMOTE_WRITE);
        if (status != IBV_WC_SUCCESS)
            return status;
    } else if (!find_span(&room, receive, srq ? srq->verbs.pd : peer->verbs.pd)) {
        status = IBV_WC_LOC_PROT_ERR;
    } else if (room.length < header + local->length) {
        status = IBV_WC_LOC_LEN_ERR;
    } else {
        copy(&room, NULL, header);
        copy(&room, local, local->length);
    }
    receive->wc = (struct ibv_wc){
        .opcode = writes ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
        .byte_len = (uint32_t)(header + local->length),
        .imm_data = work->wr.imm_data,
        .src_qp = qp->verbs.qp_num,
        .wc_flags = work->wr.opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV : work->wc.wc_flags,
        .slid = CARD_LID,
    };
    finish(peer, peer->verbs.recv_cq, receive, status);
    if (status == IBV_WC_SUCCESS)
        return status;
    peer->attr.qp_state = IBV_QPS_ERR;
    return IBV_WC_REM_OP_ERR;
}

static struct card_qp *find_peer(const struct card_qp *qp, const struct ibv_send_wr *wr)
{
    uint32_t *key = keymap_find(&card_qps, qp->verbs.qp_type == IBV_QPT_UD ? wr->wr.ud.remote_qpn
                                                                           : qp->attr.dest_qp_num);
    struct card_qp *peer = key ? container_of(key, struct card_qp, verbs.qp_num) : NULL;

    return peer && peer->attr.qp_state >= IBV_QPS_RTR && peer->attr.qp_state != IBV_QPS_ERR ? peer
                                                                                            : NULL;
}

static enum ibv_wc_status transfer(struct card_qp *qp, struct card_work *work, struct span *local,
                                   struct card_qp *peer)
{
    enum ibv_wr_opcode opcode = work->wr.opcode;

    if (!peer)
        return IBV_WC_RETRY_EXC_ERR;
    if (opcode == IBV_WR_RDMA_WRITE)
        return access_memory(&work->wr, local, peer, IBV_ACCESS_REMOTE_WRITE);
    if (opcode == IBV_WR_RDMA_READ)
        return access_memory(&work->wr, local, peer, IBV_ACCESS_REMOTE_READ);
    if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        return access_memory(&work->wr, local, peer, IBV_ACCESS_REMOTE_ATOMIC);
    return deliver(qp, work, local, peer);
}

static enum ibv_wc_status execute(struct card_qp *qp, struct card_work *work, struct card_qp *peer)
{
    static const enum ibv_wc_opcode completes_as[] = {
        [IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
        [IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
        [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
        [IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
        [IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
        [IBV_WR_LOCAL_INV] = IBV_WC_LOCAL_INV,
        [IBV_WR_BIND_MW] = IBV_WC_BIND_MW,
        [IBV_WR_SEND_WITH_INV] = IBV_WC_SEND,
    };
    enum ibv_wr_opcode opcode = work->wr.opcode;
    enum ibv_wc_status status;
    struct span local;

    work->wc.opcode = completes_as[opcode];
    if (opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        work->wc.wc_flags = IBV_WC_WITH_IMM;
    if (opcode == IBV_WR_LOCAL_INV || opcode == IBV_WR_BIND_MW)
        return IBV_WC_SUCCESS;
    if (!find_span(&local, work, qp->verbs.pd))
        return IBV_WC_LOC_PROT_ERR;
    work->wc.byte_len = (uint32_t)local.length;
    status = transfer(qp, work, &local, peer);
    return qp->verbs.qp_type == IBV_QPT_RC ? status : IBV_WC_SUCCESS;
}

static void advance(struct card_qp *qp)
{
    struct card_work *work;

    while (qp->attr.qp_state == IBV_QPS_RTS && (work = first(&qp->sends))) {
        struct card_qp *peer = find_peer(qp, &work->wr);
        enum ibv_wc_status status = execute(qp, work, peer);

        if (status == NO_RECEIVE) {
            if (!list_is_linked(&qp->waiting_link))
                list_append(&waiting, &qp->waiting_link);
            return;
        }
        finish(qp, qp->verbs.send_cq, work, status);
        if (status != IBV_WC_SUCCESS)
            qp->attr.qp_state = IBV_QPS_ERR;
        if (peer && peer->attr.qp_state == IBV_QPS_ERR)
            card_flush(peer);
    }
    list_remove(&qp->waiting_link);
    if (qp->attr.qp_state == IBV_QPS_ERR)
        card_flush(qp);
}

static int enqueue(struct list *queue, const struct ibv_send_wr *wr)
{
    size_t data = (wr->send_flags & IBV_SEND_INLINE) && wr->num_sge ? wr->sg_list->length : 0;
    struct card_work *work = calloc(1, sizeof(*work) + wr->num_sge * sizeof(*wr->sg_list) + data);

    if (!work)
        return ENOMEM;
    work->wr = *wr;
    for (int i = 0; i < wr->num_sge; i++)
        work->sges[i] = wr->sg_list[i];
    if (data > 0) /* the daemon gathers it into one SGE */
        work->sges[0].addr =
            (uintptr_t)memcpy(&work->sges[1], (void *)(uintptr_t)wr->sg_list->addr, data);
    list_append(queue, &work->link);
    return 0;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *wr, struct ibv_send_wr **refused)
{
    struct card_qp *qp = (struct card_qp *)verbs;
    int result = 0;

    CARD_LOCKED;
    for (; wr && result == 0; wr = wr->next) {
        *refused = wr;
        result = enqueue(&qp->sends, wr);
    }
    advance(qp);
    return result;
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
    struct ibv_send_wr *refused, wr = {.wr_id = bind->wr_id, .opcode = IBV_WR_BIND_MW};

    wr.send_flags = bind->send_flags;
    mw->rkey = ibv_inc_rkey(mw->rkey);
    return post_send(qp, &wr, &refused);
}

static int add_receives(struct list *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused)
{
    int result = 0;

    for (; wr && result == 0; wr = wr->next) {
        *refused = wr;
        result = enqueue(queue, &(struct ibv_send_wr){wr->wr_id, NULL, wr->sg_list, wr->num_sge,
                                                      .send_flags = IBV_SEND_SIGNALED});
    }
    list_for_each_safe (qp, &waiting, struct card_qp, waiting_link)
        advance(qp);
    return result;
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused)
{
    struct card_qp *qp = (struct card_qp *)verbs;

    CARD_LOCKED;
    int result = add_receives(&qp->receives, wr, refused);

    advance(qp);
    return result;
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused)
{
    CARD_LOCKED;
    return add_receives(&((struct card_srq *)srq)->receives, wr, refused);
}

void card_set_work_operations(struct verbs_context *context)
{
    context->context.ops.post_send = post_send;
    context->context.ops.bind_mw = bind_mw;
    context->context.ops.post_recv = post_recv;
    context->context.ops.post_srq_recv = post_srq_recv;
}
