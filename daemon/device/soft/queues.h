/* The state of QPs and SRQs, and the requests in their queues. */
#pragma once

#include "daemon/device/soft/memory.h"
#include "daemon/device/soft/spans.h"
#include "daemon/device/soft/xrcd.h"

#include <stdlib.h>

struct soft_send {
    uint64_t wr_id;
    uint32_t immediate, remote_srqn;
    uint16_t payload_size;
    uint8_t opcode;  /* enum ibv_wr_opcode */
    uint8_t flags;   /* IBV_SEND_* */
    uint8_t failure; /* the status that it was posted to fail with, or IBV_WC_SUCCESS */
    union {
        struct {
            uint64_t addr, compare_add, swap;
            uint32_t rkey;
        } remote;
        struct {
            struct ibv_ah_attr route;
            uint32_t qp_num, qkey;
        } datagram;
        struct soft_bind bind;
    };
    struct ibv_sge payload[]; /* or inline bytes, or the reason for `failure` */
};

struct soft_receive {
    uint64_t wr_id;
    uint32_t num_sge;
    struct ibv_sge sg_list[];
};

struct soft_srq {
    struct device_srq base;
    struct device_pd *pd;
    const struct soft_domain *domain; /* XRC only, like `cq` */
    struct device_cq *cq;
    struct ibv_srq_attr limits;
    struct fifo receives;
    struct list waiters;   /* senders that found it empty */
    struct list claimants; /* QPs that are filling one of its receives */
    struct list stocked_link;
};

enum soft_wait {
    SOFT_NOT_WAITING,
    SOFT_WAITING_FOR_ANSWER,
    SOFT_WAITING_FOR_RECEIVE,
};

struct soft_qp {
    struct soft_device *device;
    uint32_t number;
    enum ibv_qp_type type;
    enum ibv_qp_state state;
    bool route_arrives;
    bool established; /* IBV_EVENT_COMM_EST was raised */
    bool starved;     /* its peer found `receives` empty */
    uint64_t epoch;   /* unique in the device, and new after each reset */

    /* An XRC target has none of these, but `domain`. It only answers, so it never runs. */
    struct soft_owner *owner;
    struct device_pd *pd;
    struct device_cq *send_cq, *recv_cq;
    struct soft_srq *srq;
    const struct soft_domain *domain;

    struct fifo sends;
    uint32_t sends_to_flush; /* those left from SQE, which a return to RTS does not revive */
    uint32_t sends_to_drain; /* those posted before SQD */
    struct list ready_link;

    /* How far the first send has come. */
    struct soft_transfer transfer;
    uint64_t responder_epoch;
    uint64_t fetched; /* if `has_fetched`: its atomic operation has run, and found this */
    bool has_fetched;
    char *datagram; /* its payload, if that had to be gathered by address */
    enum soft_wait wait;
    struct timer give_up;
    struct list waiter_link;

    /* With an SRQ: at most the one receive that a long message is filling, from `claimed_from`. */
    struct fifo receives;
    struct soft_srq *claimed_from;
    struct list claimant_link;
    struct copy_barrier last_wqe; /* its event follows the fenced completions */

    struct ibv_qp_attr attr;
    struct list holds;
    struct list attachments;
    unsigned attachment_count;
};

/* What the daemon has of a QP. Only an XRC target can have several. */
struct soft_hold {
    struct device_qp base;
    struct soft_qp *qp;
    struct list link;
};

static inline struct soft_qp *soft_qp_of(const struct device_qp *qp)
{
    return container_of(qp, struct soft_hold, base)->qp;
}

/* Forgets how far the first send has come. */
static inline void soft_rewind(struct soft_qp *qp)
{
    soft_transfer_rewind(&qp->transfer);
    qp->has_fetched = false;
    if (qp->datagram)
        free(qp->datagram);
    qp->datagram = NULL;
}

static inline bool soft_qp_is_reliable(const struct soft_qp *qp)
{
    return qp->type != IBV_QPT_UC && qp->type != IBV_QPT_UD;
}

static inline bool soft_qp_can_receive(const struct soft_qp *qp)
{
    return qp->state >= IBV_QPS_RTR && qp->state <= IBV_QPS_SQE;
}
