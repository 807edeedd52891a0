/*
 * Takes a QP from RESET to RTS, for every test program in C. verbs.py does the same for Python.
 * The masks come from the specification and not from the product, so that they can test it.
 */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>

/* The attributes that the step to `state` requires. */
static inline unsigned required_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
    const unsigned path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    const unsigned responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    const unsigned requester = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
    bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;

    switch (state) {
    case IBV_QPS_INIT:
        return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
               (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    case IBV_QPS_RTR:
        return IBV_QP_STATE | (type == IBV_QPT_UD ? 0 : path) | (responds ? responder : 0);
    case IBV_QPS_RTS:
        return IBV_QP_STATE | IBV_QP_SQ_PSN | (requests || responds ? IBV_QP_TIMEOUT : 0) |
               (requests ? requester : 0);
    default:
        return IBV_QP_STATE;
    }
}

/* The caller's way to modify a QP. Gives 0 on success. */
typedef int qp_modifier(void *qp, struct ibv_qp_attr *attr, unsigned mask);

/* Takes each step from `first` to `last`. Stops at one that fails, and gives its result. */
static inline int take_qp_steps(qp_modifier *modify, void *qp, enum ibv_qp_type type,
                                struct ibv_qp_attr attr, enum ibv_qp_state first,
                                enum ibv_qp_state last)
{
    int result = 0;

    for (attr.qp_state = first; !result && attr.qp_state <= last; attr.qp_state++)
        result = modify(qp, &attr, required_mask(type, attr.qp_state));
    return result;
}

static inline int modify_ibv_qp(void *qp, struct ibv_qp_attr *attr, unsigned mask)
{
    return ibv_modify_qp(qp, attr, (int)mask);
}

/* Through libibverbs: connects a new QP to a peer on its own port, for writes and sends. */
static inline int connect_ibv_qp(struct ibv_qp *qp, uint32_t peer, uint8_t gid_index,
                                 enum ibv_mtu mtu)
{
    struct ibv_qp_attr attr = {
        .path_mtu = mtu,
        .dest_qp_num = peer,
        .qp_access_flags = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        .ah_attr = {.grh = {.sgid_index = gid_index, .hop_limit = 1},
                    .is_global = 1,
                    .port_num = 1},
        .port_num = 1,
        .timeout = 18,
        .retry_cnt = 7,
    };
    struct ibv_port_attr port;

    if (ibv_query_port(qp->context, attr.port_num, &port) ||
        ibv_query_gid(qp->context, attr.port_num, gid_index, &attr.ah_attr.grh.dgid))
        return EINVAL;
    attr.ah_attr.dlid = port.lid;
    return take_qp_steps(modify_ibv_qp, qp, qp->qp_type, attr, IBV_QPS_INIT, IBV_QPS_RTS);
}
