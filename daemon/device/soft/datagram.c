/* Both ends of UD. */
#include "daemon/device/soft/message.h"
#include "daemon/device/soft/multicast.h"
#include "daemon/device/soft/port.h"
#include "daemon/device/soft/receive.h"
#include "daemon/device/soft/state.h"

#include <endian.h>
#include <inttypes.h>

#define USE_OWN_QKEY 0x80000000U

#define GRH_VERSION 6U
#define GRH_NEXT_HEADER 0x1b
#define GRH_FLOW_LABEL_MASK 0xfffff
/* What the GRH's length counts besides the padded payload: BTH, DETH and the invariant CRC. */
#define PACKET_OVERHEAD (12 + 8 + 4)

static enum copy_status write_grh(const struct soft_spans *buffer,
                                  const struct soft_message *message)
{
    const struct ibv_global_route *route = &message->send->datagram.route.grh;
    size_t immediate_size = message->send->opcode == IBV_WR_SEND_WITH_IMM ? sizeof(uint32_t) : 0;
    struct ibv_grh grh = {
        .version_tclass_flow = htobe32(GRH_VERSION << 28 | (uint32_t)route->traffic_class << 20 |
                                       (route->flow_label & GRH_FLOW_LABEL_MASK)),
        .paylen = htobe16(PACKET_OVERHEAD + immediate_size + align_up(message->length, 4)),
        .next_hdr = GRH_NEXT_HEADER,
        .hop_limit = route->hop_limit,
        .sgid = soft_gid(route->sgid_index),
        .dgid = route->dgid,
    };
    struct soft_spans header;

    soft_spans_set(&header, &grh, sizeof(grh));
    return soft_post_copy(buffer, 0, &header);
}

static void reject(struct soft_qp *qp, const struct soft_message *message,
                   enum ibv_wc_status status, struct soft_fault *fault)
{
    struct error cause = fault->detail;

    error_format(&fault->detail, "QP %u refused a datagram of %" PRIu64 " bytes from QP %u: %s%s",
                 qp->number, message->length, message->requester->number, cause.text,
                 status == IBV_WC_LOC_LEN_ERR ? ", since the first 40 are kept for the GRH" : "");
    soft_complete_receive(qp, qp->srq, &(struct ibv_wc){.status = status}, false,
                          fault->detail.text);
    /* Anybody can send a datagram that is too long, and must not break the QP by it. */
    if (status != IBV_WC_LOC_LEN_ERR)
        soft_fail_qp(qp, IBV_QPS_ERR, fault);
}

static bool accepts(const struct soft_qp *qp, const struct soft_message *message)
{
    uint32_t qkey = message->send->datagram.qkey;

    if (qkey & USE_OWN_QKEY)
        qkey = message->requester->attr.qkey;
    return qp && qp->type == IBV_QPT_UD && soft_qp_can_receive(qp) && qp->attr.qkey == qkey;
}

static void deliver(struct soft_qp *qp, struct soft_message *message)
{
    const struct soft_send *send = message->send;
    const struct soft_receive *receive =
        accepts(qp, message) ? soft_next_receive(qp, qp->srq) : NULL;
    enum copy_status status = COPY_DONE;
    struct soft_spans buffer;

    message->spans_touched++;
    if (!receive)
        return;

    struct ibv_wc wc = {
        .opcode = IBV_WC_RECV,
        .byte_len = sizeof(struct ibv_grh) + message->length,
        .src_qp = message->requester->number,
        .slid = SOFT_LID,
        .sl = send->datagram.route.sl,
    };

    wc.status = soft_open_receive(soft_receiving_pd(qp, qp->srq), receive, wc.byte_len, &buffer,
                                  &message->fault);
    if (wc.status != IBV_WC_SUCCESS) {
        reject(qp, message, wc.status, &message->fault);
        return;
    }
    if (send->datagram.route.is_global) {
        status = write_grh(&buffer, message);
        wc.wc_flags |= IBV_WC_GRH;
    }
    if (send->opcode == IBV_WR_SEND_WITH_IMM) {
        wc.imm_data = send->immediate;
        wc.wc_flags |= IBV_WC_WITH_IMM;
    }
    if (status <= COPY_PENDING)
        status = soft_post_copy(&buffer, sizeof(struct ibv_grh), &message->local);
    message->bytes_copied += message->length;
    if (status == COPY_UNMAPPED) {
        (void)soft_fault_public(&message->fault, SOFT_UNMAPPED_TEXT);
        reject(qp, message, IBV_WC_LOC_PROT_ERR, &message->fault);
    } else if (status <= COPY_PENDING) {
        /* A sender never waits for a receiver's page faults, so the completion does. */
        if (buffer.by_address)
            soft_fence_completions(qp->pd->context);
        soft_complete_receive(qp, qp->srq, &wc, send->flags & IBV_SEND_SOLICITED, NULL);
    }
}

/* Brings a payload that is reached by address into the daemon, once for all its receivers. */
static enum soft_outcome gather(struct soft_message *message)
{
    struct soft_qp *qp = message->requester;
    struct soft_spans payload;

    if (!qp->datagram && !(qp->datagram = malloc(message->length)))
        return soft_local_outcome(message, COPY_NO_MEMORY);
    soft_spans_set(&payload, qp->datagram, message->length);
    while (qp->transfer.bytes_done < message->length) {
        enum copy_status status = soft_copy_slice(&qp->transfer, &payload, &message->local).status;

        if (status != COPY_DONE)
            return soft_local_outcome(message, status);
    }
    soft_spans_set(&message->local, qp->datagram, message->length);
    return SOFT_DONE;
}

enum soft_outcome soft_send_datagram(struct soft_message *message)
{
    struct soft_device *device = message->requester->device;
    const struct ibv_ah_attr *route = &message->send->datagram.route;
    uint32_t qp_num = message->send->datagram.qp_num;

    if (message->length > SOFT_MTU_BYTES)
        return soft_fail_message(message, IBV_WC_LOC_LEN_ERR,
                                 "a datagram of %" PRIu64 " bytes is longer than the MTU of %d",
                                 message->length, SOFT_MTU_BYTES);

    enum soft_outcome outcome = message->local.by_address ? gather(message) : SOFT_DONE;

    if (outcome != SOFT_DONE)
        return outcome;
    if (soft_route_arrives(route)) {
        deliver(numbers_find(&device->qps, qp_num), message);
        return SOFT_DONE;
    }

    struct list *members = route->is_global && qp_num == SOFT_MULTICAST_QP_NUM
                               ? soft_group_members(device, &route->grh.dgid)
                               : NULL;

    if (members) {
        list_for_each (member, members, struct soft_attachment, group_link)
            deliver(member->qp, message);
    }
    return SOFT_DONE;
}
