#include "daemon/device/soft/send.h"

#include "daemon/device/soft/access.h"
#include "daemon/device/soft/message.h"
#include "daemon/device/soft/port.h"
#include "daemon/device/soft/ready.h"
#include "daemon/device/soft/receive.h"
#include "daemon/device/soft/state.h"
#include "proto/names.h"
#include "proto/work.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

static_assert(sizeof(struct soft_send) + SOFT_MAX_INLINE <= FIFO_CHUNK_BYTES &&
                  SOFT_MAX_SGE * sizeof(struct ibv_sge) <= SOFT_MAX_INLINE,
              "the longest request fits in a chunk");

static size_t send_size(size_t payload_size)
{
    return sizeof(struct soft_send) + align_up(payload_size, sizeof(uint64_t));
}

/* Leaves the payload, and what depends on the opcode, to the caller. */
static struct soft_send *enqueue(struct soft_qp *qp, uint64_t wr_id, size_t payload_size)
{
    struct soft_send *send = fifo_push(&qp->sends, &qp->device->pool, send_size(payload_size));

    if (send) {
        send->wr_id = wr_id;
        send->payload_size = payload_size;
    }
    return send;
}

int soft_post_failure(struct device_qp *qp, uint64_t wr_id, enum ibv_wc_status status,
                      const char *reason)
{
    size_t length = reason ? strnlen(reason, ERROR_TEXT_SIZE - 1) : 0;
    struct soft_send *send = enqueue(soft_qp_of(qp), wr_id, length);

    if (!send)
        return -ENOMEM;
    send->failure = status == IBV_WC_SUCCESS ? IBV_WC_GENERAL_ERR : status;
    if (length > 0)
        memcpy(send->payload, reason, length);
    return 0;
}

static void store_operands(struct soft_send *send, const struct soft_qp *qp,
                           const struct device_send_wr *wr)
{
    if (qp->type == IBV_QPT_UD) {
        send->datagram.route = container_of(wr->ud.ah, struct soft_ah, base)->route;
        send->datagram.qp_num = wr->ud.remote_qpn;
        send->datagram.qkey = wr->ud.remote_qkey;
    } else if (wr->opcode == IBV_WR_BIND_MW) {
        send->bind = (struct soft_bind){
            .addr = wr->bind.addr,
            .length = wr->bind.mr ? wr->bind.length : 0,
            .window_key = wr->bind.mw->rkey,
            .region_key = wr->bind.mr ? wr->bind.mr->lkey : 0,
            .access = wr->bind.access,
            .new_tag = (uint8_t)wr->bind.rkey,
        };
    } else {
        send->remote.addr = wr->remote.remote_addr;
        send->remote.compare_add = wr->remote.compare_add;
        send->remote.swap = wr->remote.swap;
        send->remote.rkey = wr->remote.rkey;
    }
}

int soft_post_send(struct device_qp *qp, const struct device_send_wr *wr, struct error *error)
{
    struct soft_qp *pair = soft_qp_of(qp);
    bool is_inline = wr->flags & IBV_SEND_INLINE;

    if (pair->state < IBV_QPS_RTS)
        return refuse(error, EINVAL, "QP %u is in %s; sends can be posted from RTS on",
                      pair->number, qp_state_name(pair->state));
    if (pair->type == IBV_QPT_UD && container_of(wr->ud.ah, struct soft_ah, base)->pd != pair->pd) {
        if (soft_post_failure(qp, wr->wr_id, IBV_WC_LOC_QP_OP_ERR,
                              "the address handle and the QP are in different PDs") < 0)
            return refuse_no_memory(error);
        return 0;
    }

    struct soft_send *send = enqueue(
        pair, wr->wr_id, is_inline ? wr->inline_length : wr->num_sge * sizeof(struct ibv_sge));

    if (!send)
        return refuse_no_memory(error);
    send->opcode = wr->opcode;
    send->flags = wr->flags;
    send->failure = IBV_WC_SUCCESS;
    send->immediate = wr->immediate;
    send->remote_srqn = wr->remote_srqn;
    store_operands(send, pair, wr);
    if (send->payload_size > 0)
        memcpy(send->payload, is_inline ? wr->inline_data : wr->sg_list, send->payload_size);
    return 0;
}

void soft_ring_send(struct device_qp *qp)
{
    soft_make_ready(soft_qp_of(qp));
}

static enum soft_outcome fail_with(struct soft_message *message, enum ibv_wc_status status)
{
    message->status = status;
    return SOFT_FAILED;
}

/* Finds the requester's memory, and the length of the message even if it fails. */
static bool open_local(struct soft_message *message, struct soft_send *send)
{
    unsigned count = send->payload_size / sizeof(struct ibv_sge);
    unsigned access = work_is(send->opcode, WORK_READS) ? IBV_ACCESS_LOCAL_WRITE : 0;

    if (send->flags & IBV_SEND_INLINE) {
        soft_spans_set(&message->local, send->payload, send->payload_size);
    } else if (!soft_access_local(message->requester->pd, send->payload, count, access, UINT64_MAX,
                                  &message->local, &message->fault)) {
        soft_spans_clear(&message->local);
        for (unsigned i = 0; i < count; i++)
            message->length += send->payload[i].length;
        return false;
    }
    message->length = message->local.length;
    return true;
}

/* Stores what an atomic operation found, which is no longer the responder's concern. */
static enum soft_outcome store_fetched(struct soft_message *message)
{
    struct soft_qp *qp = message->requester;
    struct soft_spans fetched;
    struct copy_result result;

    soft_spans_set(&fetched, &qp->fetched, message->local.length);
    result = soft_copy_slice(&qp->transfer, &message->local, &fetched);
    if (result.status != COPY_DONE)
        return soft_local_outcome(message, result.status);
    return qp->transfer.bytes_done < fetched.length ? SOFT_PARTLY_DONE : SOFT_DONE;
}

/*
 * Counts what a worker has finished, and says if that ends the request. A responder may have seen
 * the bytes and gone by now, so it is not asked again unless a receive is to be completed.
 */
static bool collect_copy(struct soft_message *message)
{
    struct soft_qp *qp = message->requester;
    unsigned opcode = message->send->opcode;
    struct copy_result result;

    if (!qp->transfer.slot.copy || !copy_collect(&qp->transfer.slot, &result))
        return false;
    if (work_is(opcode, WORK_ATOMIC) && !qp->has_fetched) {
        qp->fetched = result.fetched;
        qp->has_fetched = true;
        return false;
    }
    qp->transfer.bytes_done += result.length;
    return qp->transfer.bytes_done == message->length &&
           (opcode == IBV_WR_RDMA_WRITE || work_is(opcode, WORK_READS));
}

static enum soft_outcome transmit(struct soft_message *message, struct soft_send *send)
{
    const struct soft_qp *qp = message->requester;
    bool has_memory = open_local(message, send);
    enum soft_outcome outcome;

    /* A read's own memory is not looked at until the answer comes, so the responder acts first. */
    if (!has_memory && !work_is(send->opcode, WORK_READS))
        return fail_with(message, IBV_WC_LOC_PROT_ERR);
    if (message->length > SOFT_MAX_MESSAGE)
        return soft_fail_message(message, IBV_WC_LOC_LEN_ERR,
                                 "the message has %" PRIu64 " bytes; soft0 carries up to %" PRIu64,
                                 message->length, SOFT_MAX_MESSAGE);
    if (work_is(send->opcode, WORK_ATOMIC) && message->length != sizeof(uint64_t))
        return soft_fail_message(message, IBV_WC_LOC_LEN_ERR,
                                 "an atomic operation returns 8 bytes, and its SGEs hold %" PRIu64,
                                 message->length);
    if (collect_copy(message))
        return SOFT_DONE;
    if (qp->type == IBV_QPT_UD)
        return soft_send_datagram(message);

    outcome = qp->has_fetched ? SOFT_PARTLY_DONE : soft_send_connected(message);
    if (qp->has_fetched)
        outcome = store_fetched(message);
    /* The fault is still that of open_local(), since a responder that succeeds writes none. */
    return outcome == SOFT_DONE && !has_memory ? fail_with(message, IBV_WC_LOC_PROT_ERR) : outcome;
}

/* Requests run one at a time and in order, which is all that IBV_SEND_FENCE asks for. */
static enum soft_outcome execute(struct soft_message *message, struct soft_send *send)
{
    const struct soft_qp *qp = message->requester;
    bool succeeded;

    if (send->failure != IBV_WC_SUCCESS)
        return soft_fail_message(message, send->failure, "%.*s", send->payload_size,
                                 (const char *)send->payload);
    if (send->opcode == IBV_WR_BIND_MW)
        succeeded = soft_bind_window(qp->pd, qp->number, &send->bind, &message->fault);
    else if (send->opcode == IBV_WR_LOCAL_INV)
        succeeded = soft_invalidate(qp->pd, 0, send->immediate, &message->fault);
    else
        return transmit(message, send);
    return succeeded ? SOFT_DONE : fail_with(message, IBV_WC_MW_BIND_ERR);
}

static enum ibv_wc_opcode completion_opcode(enum ibv_wr_opcode opcode)
{
    switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ:
        return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
        return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return IBV_WC_FETCH_ADD;
    case IBV_WR_LOCAL_INV:
        return IBV_WC_LOCAL_INV;
    case IBV_WR_BIND_MW:
        return IBV_WC_BIND_MW;
    default:
        return IBV_WC_SEND;
    }
}

/* Completes the first send, and removes it. */
static void retire(struct soft_qp *qp, enum ibv_wc_status status, uint32_t length,
                   const char *reason)
{
    const struct soft_send *send = fifo_first(&qp->sends);
    bool succeeded = status == IBV_WC_SUCCESS;

    if (!succeeded || (send->flags & IBV_SEND_SIGNALED)) {
        struct ibv_wc wc = {.wr_id = send->wr_id, .status = status, .qp_num = qp->number};

        if (succeeded) {
            wc.opcode = completion_opcode(send->opcode);
            wc.byte_len = length;
        }
        soft_complete(qp, qp->send_cq, &wc, false, reason);
    }
    fifo_pop(&qp->sends, &qp->device->pool, send_size(send->payload_size));
    soft_rewind(qp);
}

/* An unreliable QP that is up loses only its send queue. */
static enum ibv_qp_state state_after_failure(const struct soft_qp *qp)
{
    return soft_qp_is_reliable(qp) || qp->state < IBV_QPS_RTS ? IBV_QPS_ERR : IBV_QPS_SQE;
}

static bool run_first_send(struct soft_qp *qp, struct soft_send *send, uint64_t *cost)
{
    struct soft_message message; /* not zeroed, since it is long */

    message.requester = qp;
    message.send = send;
    message.length = message.bytes_copied = 0;
    message.failed_locally = false;
    message.spans_touched = 0;
    soft_spans_clear(&message.local);

    enum soft_outcome outcome = execute(&message, send);

    *cost += message.bytes_copied +
             (uint64_t)SOFT_STEP_COST * (message.local.count + message.spans_touched);
    if (outcome == SOFT_BLOCKED)
        return false;
    soft_stop_waiting(qp);
    if (outcome == SOFT_PARTLY_DONE || outcome == SOFT_COPYING)
        return outcome == SOFT_PARTLY_DONE;
    if (outcome == SOFT_FAILED) {
        retire(qp, message.status, 0, soft_fault_text(&message.fault, qp->owner));
        soft_fail_qp(qp, state_after_failure(qp), &message.fault);
        return true;
    }
    retire(qp, IBV_WC_SUCCESS, message.length, NULL);
    if (qp->sends_to_drain > 0 && --qp->sends_to_drain == 0 && qp->attr.en_sqd_async_notify)
        soft_raise_qp_event(qp, IBV_EVENT_SQ_DRAINED, NULL);
    return qp->sends.count > 0 || qp->state == IBV_QPS_ERR;
}

bool soft_step(struct soft_qp *qp, uint64_t *cost)
{
    struct soft_send *send = fifo_first(&qp->sends);

    *cost += SOFT_STEP_COST;
    if (!send)
        return qp->state == IBV_QPS_ERR && soft_flush_receive(qp);
    if (qp->state == IBV_QPS_ERR || qp->state == IBV_QPS_SQE || qp->sends_to_flush > 0) {
        if (qp->sends_to_flush > 0)
            qp->sends_to_flush--;
        retire(qp, IBV_WC_WR_FLUSH_ERR, 0, NULL);
        return true;
    }
    if ((qp->state == IBV_QPS_SQD && qp->sends_to_drain == 0) ||
        (qp->transfer.slot.copy && copy_is_queued(&qp->transfer.slot)))
        return false;
    return run_first_send(qp, send, cost);
}
