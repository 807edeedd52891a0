/* The responder's side of RC, UC and XRC. */
#include "daemon/device/soft/access.h"
#include "daemon/device/soft/message.h"
#include "daemon/device/soft/port.h"
#include "daemon/device/soft/receive.h"
#include "daemon/device/soft/state.h"
#include "proto/names.h"
#include "proto/work.h"

#include <inttypes.h>

struct response {
    struct soft_qp *qp;
    struct soft_srq *srq;
    struct device_pd *pd;
    struct soft_message *message;
    const struct soft_receive *receive; /* if the request consumes one */
    struct soft_spans memory;
    struct soft_fault *fault;
};

/* Both ends read the result, each in the form that is meant for it. */
static void add_context_to_fault(const struct response *response, struct error *summary)
{
    const struct soft_message *message = response->message;
    struct soft_fault *fault = response->fault;
    struct error cause = fault->detail;

    error_format(&fault->detail, "QP %u refused %s from QP %u: %s", response->qp->number,
                 wr_opcode_name(message->send->opcode), message->requester->number, cause.text);
    if (!fault->owner)
        return;
    error_format(summary, "QP %u refused %s from QP %u: %s", response->qp->number,
                 wr_opcode_name(message->send->opcode), message->requester->number, fault->summary);
    fault->summary = summary->text;
}

/* Leaves in the message only what its requester may read, with the numbers that it sent. */
static void tell_requester(struct soft_message *message, enum ibv_wc_status status)
{
    struct soft_fault *fault = &message->fault;
    const struct soft_send *send = message->send;
    bool is_foreign = fault->owner && fault->owner != message->requester->owner;
    const char *summary = fault->summary;

    message->status = status;
    fault->owner = NULL;
    fault->summary = NULL;
    if (!is_foreign)
        return;
    if (status == IBV_WC_REM_OP_ERR)
        error_format(&fault->detail, "%s", summary);
    else if (send->opcode == IBV_WR_SEND_WITH_INV)
        error_format(&fault->detail, "%s (rkey 0x%x)", summary, send->immediate);
    else
        error_format(&fault->detail, "%s (rkey 0x%x, %" PRIu64 " bytes at 0x%" PRIx64 ")", summary,
                     send->remote.rkey, message->length, send->remote.addr);
}

/*
 * Fails the responder for the fault that was just found. It learns of it through the receive that
 * the request had, which gets `receive_status`, or else through an event.
 */
static enum soft_outcome reject(struct response *response, enum ibv_wc_status requester_status,
                                enum ibv_wc_status receive_status)
{
    struct soft_qp *qp = response->qp;
    struct error summary;

    add_context_to_fault(response, &summary);
    if (response->receive)
        soft_complete_receive(
            qp, response->srq, &(struct ibv_wc){.status = receive_status}, false,
            soft_fault_text(response->fault, soft_owner_of(response->pd->context)));
    soft_fail_qp(qp, IBV_QPS_ERR, response->fault);
    if (!response->receive)
        soft_raise_qp_event(qp,
                            requester_status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR
                                                                      : IBV_EVENT_QP_REQ_ERR,
                            response->fault);
    tell_requester(response->message, requester_status);
    return SOFT_FAILED;
}

/* For a fault in the request itself, which an unreliable responder drops without a trace. */
static enum soft_outcome reject_request(struct response *response, enum ibv_wc_status status)
{
    if (!soft_qp_is_reliable(response->qp))
        return SOFT_DONE;
    return reject(response, status, IBV_WC_LOC_ACCESS_ERR);
}

static bool find_srq(struct response *response)
{
    const struct soft_qp *qp = response->qp;
    uint32_t number = response->message->send->remote_srqn;
    struct soft_srq *srq = qp->srq;

    if (qp->domain) {
        srq = numbers_find(&qp->device->srqs, number);
        if (!srq || srq->domain != qp->domain)
            return soft_fault_public(response->fault, "its XRC domain has no SRQ %u", number);
    }
    response->srq = srq;
    /* An SRQ's PD guards only its receives, except for an XRC target, which has none. */
    response->pd = qp->type == IBV_QPT_XRC_RECV ? srq->pd : qp->pd;
    return true;
}

/* The remote right that an opcode needs; 0 for sends. */
static unsigned right_for(enum ibv_wr_opcode opcode)
{
    if (opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        return IBV_ACCESS_REMOTE_WRITE;
    if (opcode == IBV_WR_RDMA_READ)
        return IBV_ACCESS_REMOTE_READ;
    return work_is(opcode, WORK_ATOMIC) ? IBV_ACCESS_REMOTE_ATOMIC : 0;
}

static bool is_enabled(struct response *response, unsigned right)
{
    const struct ibv_qp_attr *attr = &response->qp->attr;
    uint64_t addr = response->message->send->remote.addr;

    if (right & ~attr->qp_access_flags)
        return soft_fault_public(response->fault, "its qp_access_flags lack %s",
                                 soft_right_name(right));
    if ((right & ~IBV_ACCESS_REMOTE_WRITE) && attr->max_dest_rd_atomic == 0)
        return soft_fault_public(response->fault,
                                 "its max_dest_rd_atomic is 0, so it serves no reads or atomics");
    if (right == IBV_ACCESS_REMOTE_ATOMIC && addr % sizeof(uint64_t) != 0)
        return soft_fault_public(response->fault,
                                 "the address must be a multiple of 8, and is %" PRIu64 " past one",
                                 addr % sizeof(uint64_t));
    return true;
}

/* For a slice or an atomic operation that is not done. */
static enum soft_outcome copy_outcome(struct response *response, struct copy_result result)
{
    struct soft_message *message = response->message;
    unsigned right = right_for(message->send->opcode);
    bool is_source = right & ~IBV_ACCESS_REMOTE_WRITE;

    if (result.at_source != is_source || result.status == COPY_PENDING ||
        result.status == COPY_NO_MEMORY)
        return soft_local_outcome(message, result.status);
    if (result.status == COPY_EXITED) {
        /* The next step finds it silent, as it will be once its connection is cleaned up. */
        (void)soft_fault_public(response->fault, "its process has exited");
        soft_fail_qp(response->qp, IBV_QPS_ERR, response->fault);
        return SOFT_PARTLY_DONE;
    }
    (void)soft_fault_public(response->fault, SOFT_UNMAPPED_TEXT);
    return right ? reject_request(response, IBV_WC_REM_ACCESS_ERR)
                 : reject(response, IBV_WC_REM_OP_ERR, IBV_WC_LOC_PROT_ERR);
}

static enum soft_outcome run_atomic(struct response *response)
{
    const struct soft_send *send = response->message->send;
    struct soft_qp *requester = response->message->requester;
    struct copy_request request = {
        .from = response->memory.span[0].start,
        .length = sizeof(uint64_t),
        .operation =
            send->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? COPY_FETCH_ADD : COPY_COMPARE_SWAP,
        .compare_add = send->remote.compare_add,
        .swap = send->remote.swap,
    };
    struct copy_result result;

    /* Only an iova that differs from its address can put an aligned one on an unaligned word. */
    if ((uintptr_t)request.from.address % sizeof(uint64_t) != 0) {
        (void)soft_fault_public(response->fault, "the window does not start at a multiple of 8");
        return reject_request(response, IBV_WC_REM_INV_REQ_ERR);
    }
    result = copy_run(&requester->transfer.slot, &request);
    if (result.status != COPY_DONE)
        return copy_outcome(response, result);
    requester->fetched = result.fetched;
    requester->has_fetched = true;
    return SOFT_PARTLY_DONE;
}

static enum soft_outcome finish_receive(struct response *response)
{
    const struct soft_message *message = response->message;
    const struct soft_send *send = message->send;
    struct ibv_wc wc = {
        .opcode =
            send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
        .byte_len = message->length,
        .src_qp = message->requester->number,
        .slid = SOFT_LID,
        .sl = message->requester->attr.ah_attr.sl,
    };

    if (send->opcode == IBV_WR_SEND_WITH_INV) {
        if (!soft_invalidate(response->pd, response->qp->number, send->immediate, response->fault))
            return reject(response, IBV_WC_REM_ACCESS_ERR, IBV_WC_LOC_ACCESS_ERR);
        wc.wc_flags = IBV_WC_WITH_INV;
        wc.invalidated_rkey = send->immediate;
    } else if (send->opcode != IBV_WR_SEND) {
        wc.wc_flags = IBV_WC_WITH_IMM;
        wc.imm_data = send->immediate;
    }
    soft_complete_receive(response->qp, response->srq, &wc, send->flags & IBV_SEND_SOLICITED, NULL);
    return SOFT_DONE;
}

static enum soft_outcome transfer(struct response *response)
{
    struct soft_message *message = response->message;
    struct soft_qp *requester = message->requester;
    struct copy_result result;

    /* A responder that was reset meanwhile has forgotten the start of the message. */
    if (requester->responder_epoch != response->qp->epoch) {
        requester->responder_epoch = response->qp->epoch;
        soft_rewind(requester);
    }
    /* Its requester has nowhere to put the answer, and fails for that. */
    if (message->local.length < message->length)
        return SOFT_DONE;
    result = message->send->opcode == IBV_WR_RDMA_READ
                 ? soft_copy_slice(&requester->transfer, &message->local, &response->memory)
                 : soft_copy_slice(&requester->transfer, &response->memory, &message->local);
    message->bytes_copied = result.length;
    message->spans_touched = response->memory.count;
    if (result.status == COPY_DONE && requester->transfer.bytes_done == message->length)
        return response->receive ? finish_receive(response) : SOFT_DONE;

    if (result.status <= COPY_PENDING && response->receive &&
        !soft_claim_receive(response->qp, response->srq))
        result.status = COPY_NO_MEMORY;
    return result.status == COPY_DONE ? SOFT_PARTLY_DONE : copy_outcome(response, result);
}

static enum soft_outcome respond_to_send(struct response *response)
{
    enum ibv_wc_status status =
        soft_open_receive(soft_receiving_pd(response->qp, response->srq), response->receive,
                          response->message->length, &response->memory, response->fault);

    if (status == IBV_WC_SUCCESS)
        return transfer(response);
    return reject(response,
                  status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR,
                  status);
}

static enum soft_outcome respond_to_rdma(struct response *response, unsigned right)
{
    const struct soft_message *message = response->message;
    struct soft_range range = {
        .addr = message->send->remote.addr,
        .length = message->length,
        .key = message->send->remote.rkey,
        .access = right,
        .qp_num = response->qp->number,
    };

    if (!soft_access_remote(response->pd, &range, &response->memory, response->fault))
        return reject_request(response, IBV_WC_REM_ACCESS_ERR);
    return right == IBV_ACCESS_REMOTE_ATOMIC ? run_atomic(response) : transfer(response);
}

enum soft_outcome soft_respond(struct soft_qp *responder, struct soft_message *message,
                               struct soft_srq **srq)
{
    unsigned right = right_for(message->send->opcode);
    struct response response; /* not zeroed, since `memory` is long */

    response.qp = responder;
    response.message = message;
    response.receive = NULL;
    response.fault = &message->fault;

    if (responder->state == IBV_QPS_RTR && !responder->established) {
        responder->established = true;
        soft_raise_qp_event(responder, IBV_EVENT_COMM_EST, NULL);
    }
    if (!find_srq(&response) || !is_enabled(&response, right))
        return reject_request(&response, IBV_WC_REM_INV_REQ_ERR);
    if (right == 0 || message->send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
        *srq = response.srq;
        response.receive = soft_next_receive(responder, response.srq);
        if (!response.receive)
            return SOFT_BLOCKED;
    }
    return right ? respond_to_rdma(&response, right) : respond_to_send(&response);
}
