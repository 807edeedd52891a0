/* The QP state machine: which changes are legal, and with which attributes. */
#include "daemon/device/software/port.h"
#include "daemon/device/software/state.h"
#include "proto/names.h"

#include <string.h>

#define MAX_24_BITS 0xffffff
#define MAX_TIMER_CODE 31
#define MAX_RETRY_COUNT 7

#define BINDING (IBV_QP_PKEY_INDEX | IBV_QP_PORT)
#define RIGHTS (IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY)
#define PEER (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
#define MIGRATION (IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE)
#define RELIABLE_RESPONDER (IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define RELIABLE_REQUESTER (IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY)
#define RELIABLE (RELIABLE_RESPONDER | RELIABLE_REQUESTER | IBV_QP_TIMEOUT)
#define WHILE_SENDING (IBV_QP_CUR_STATE | RIGHTS | MIGRATION | IBV_QP_MIN_RNR_TIMER)

/* The masks are for all types of QP together; each type leaves out what it does not have. */
static const struct transition {
    enum ibv_qp_state from, to;
    unsigned required, optional;
} transitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, BINDING | RIGHTS, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, BINDING | RIGHTS},
    {IBV_QPS_INIT, IBV_QPS_RTR, PEER | RELIABLE_RESPONDER,
     IBV_QP_PKEY_INDEX | RIGHTS | IBV_QP_ALT_PATH},
    {IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | RELIABLE_REQUESTER, WHILE_SENDING},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, WHILE_SENDING},
    {IBV_QPS_RTS, IBV_QPS_SQD, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY},
    {IBV_QPS_SQD, IBV_QPS_RTS, 0, WHILE_SENDING},
    {IBV_QPS_SQD, IBV_QPS_SQD, 0, BINDING | RIGHTS | IBV_QP_AV | MIGRATION | RELIABLE},
    {IBV_QPS_SQE, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | RIGHTS},
};

static unsigned absent_attributes(enum ibv_qp_type type)
{
    switch (type) {
    case IBV_QPT_UD:
        return IBV_QP_ACCESS_FLAGS | PEER | MIGRATION | RELIABLE;
    case IBV_QPT_UC:
        return IBV_QP_QKEY | RELIABLE;
    case IBV_QPT_XRC_SEND:
        return IBV_QP_QKEY | RELIABLE_RESPONDER;
    case IBV_QPT_XRC_RECV:
        return IBV_QP_QKEY | RELIABLE_REQUESTER;
    default:
        return IBV_QP_QKEY;
    }
}

/* Like the kernel, XRC QPs take RC's masks and ignore the other half of the connection. */
static unsigned ignored_attributes(enum ibv_qp_type type)
{
    if (type == IBV_QPT_XRC_SEND)
        return RELIABLE_RESPONDER;
    return type == IBV_QPT_XRC_RECV ? RELIABLE_REQUESTER : 0;
}

static const struct transition *find_transition(enum ibv_qp_state from, enum ibv_qp_state to)
{
    static const struct transition without_attributes;

    if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
        return &without_attributes;
    for (size_t i = 0; i < ARRAY_SIZE(transitions); i++) {
        if (transitions[i].from == from && transitions[i].to == to)
            return &transitions[i];
    }
    return NULL;
}

static const char *ways_out(enum ibv_qp_state state)
{
    switch (state) {
    case IBV_QPS_RESET:
        return "INIT or RESET";
    case IBV_QPS_INIT:
        return "RTR, INIT, ERR or RESET";
    case IBV_QPS_RTR:
    case IBV_QPS_SQE:
        return "RTS, ERR or RESET";
    case IBV_QPS_RTS:
    case IBV_QPS_SQD:
        return "RTS, SQD, ERR or RESET";
    default:
        return "RESET or ERR";
    }
}

static int check_transition(const struct soft_qp *qp, enum ibv_qp_state next, unsigned mask,
                            struct error *error)
{
    const struct transition *transition = find_transition(qp->state, next);
    const char *from = qp_state_name(qp->state), *to = qp_state_name(next);
    char names[FLAGS_TEXT_SIZE];

    if (!transition)
        return refuse(error, EINVAL, "a QP cannot go from %s to %s, only to %s", from, to,
                      ways_out(qp->state));

    unsigned present = ~absent_attributes(qp->type);
    unsigned missing = transition->required & present & ~mask;
    unsigned allowed = IBV_QP_STATE | ((transition->required | transition->optional) & present);

    if (qp->state == IBV_QPS_SQD && (qp->type == IBV_QPT_UD || qp->type == IBV_QPT_UC))
        allowed &= ~(unsigned)IBV_QP_PORT;
    if (missing)
        return refuse(error, EINVAL, "%s to %s needs %s", from, to,
                      flags_text(FLAGS_QP_ATTR, missing, names, sizeof(names)));
    if (mask & ~allowed)
        return refuse(error, EINVAL, "%s to %s on a QP of type %s does not take %s", from, to,
                      qp_type_name(qp->type),
                      flags_text(FLAGS_QP_ATTR, mask & ~allowed, names, sizeof(names)));
    if (qp->sends_to_drain > 0 && (next == IBV_QPS_RTS || next == IBV_QPS_SQD))
        return refuse(error, EINVAL, "SQD to %s must wait until %u more request%s drained", to,
                      qp->sends_to_drain, qp->sends_to_drain == 1 ? " has" : "s have");
    return 0;
}

static int check_ranges(const struct ibv_qp_attr *attr, unsigned mask, struct error *error)
{
    const struct {
        unsigned bit;
        const char *name;
        uint32_t value, lowest, highest;
    } fields[] = {
        {IBV_QP_PATH_MTU, "path_mtu", attr->path_mtu, IBV_MTU_256, IBV_MTU_4096},
        {IBV_QP_DEST_QPN, "dest_qp_num", attr->dest_qp_num, 0, MAX_24_BITS},
        {IBV_QP_TIMEOUT, "timeout", attr->timeout, 0, MAX_TIMER_CODE},
        {IBV_QP_ALT_PATH, "alt_timeout", attr->alt_timeout, 0, MAX_TIMER_CODE},
        {IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", attr->min_rnr_timer, 0, MAX_TIMER_CODE},
        {IBV_QP_RETRY_CNT, "retry_cnt", attr->retry_cnt, 0, MAX_RETRY_COUNT},
        {IBV_QP_RNR_RETRY, "rnr_retry", attr->rnr_retry, 0, MAX_RETRY_COUNT},
        {IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic", attr->max_rd_atomic, 0, SOFT_MAX_RD_ATOMIC},
        {IBV_QP_MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", attr->max_dest_rd_atomic, 0,
         SOFT_MAX_RD_ATOMIC},
        {IBV_QP_PATH_MIG_STATE, "path_mig_state", attr->path_mig_state, 0, IBV_MIG_ARMED},
    };

    for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
        if ((mask & fields[i].bit) &&
            (fields[i].value < fields[i].lowest || fields[i].value > fields[i].highest))
            return refuse(error, EINVAL, "%s is %u; it must be from %u to %u", fields[i].name,
                          fields[i].value, fields[i].lowest, fields[i].highest);
    }
    return 0;
}

static int check_addresses(const struct soft_device *device, const struct ibv_qp_attr *attr,
                           unsigned mask, struct error *error)
{
    if ((mask & IBV_QP_PORT) && soft_check_port(device, "port_num", attr->port_num, error) < 0)
        return -EINVAL;
    if ((mask & IBV_QP_PKEY_INDEX) &&
        soft_check_pkey_index(device, "pkey_index", attr->pkey_index, error) < 0)
        return -EINVAL;
    if ((mask & IBV_QP_AV) && soft_check_route(device, &attr->ah_attr, error) < 0)
        return -EINVAL;
    if ((mask & IBV_QP_ALT_PATH) &&
        (soft_check_port(device, "alt_port_num", attr->alt_port_num, error) < 0 ||
         soft_check_pkey_index(device, "alt_pkey_index", attr->alt_pkey_index, error) < 0 ||
         soft_check_route(device, &attr->alt_ah_attr, error) < 0))
        return -EINVAL;
    return 0;
}

#define FIELD(bit, name)                                                                           \
    {                                                                                              \
        (bit), offsetof(struct ibv_qp_attr, name), sizeof(((struct ibv_qp_attr *)NULL)->name)      \
    }

static void store_attributes(struct ibv_qp_attr *stored, const struct ibv_qp_attr *attr,
                             unsigned mask)
{
    static const struct {
        unsigned bit, offset, size;
    } fields[] = {
        FIELD(IBV_QP_ACCESS_FLAGS, qp_access_flags),
        FIELD(IBV_QP_PKEY_INDEX, pkey_index),
        FIELD(IBV_QP_PORT, port_num),
        FIELD(IBV_QP_QKEY, qkey),
        FIELD(IBV_QP_AV, ah_attr),
        FIELD(IBV_QP_PATH_MTU, path_mtu),
        FIELD(IBV_QP_TIMEOUT, timeout),
        FIELD(IBV_QP_RETRY_CNT, retry_cnt),
        FIELD(IBV_QP_RNR_RETRY, rnr_retry),
        FIELD(IBV_QP_RQ_PSN, rq_psn),
        FIELD(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic),
        FIELD(IBV_QP_ALT_PATH, alt_ah_attr),
        FIELD(IBV_QP_ALT_PATH, alt_pkey_index),
        FIELD(IBV_QP_ALT_PATH, alt_port_num),
        FIELD(IBV_QP_ALT_PATH, alt_timeout),
        FIELD(IBV_QP_MIN_RNR_TIMER, min_rnr_timer),
        FIELD(IBV_QP_SQ_PSN, sq_psn),
        FIELD(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic),
        FIELD(IBV_QP_PATH_MIG_STATE, path_mig_state),
        FIELD(IBV_QP_DEST_QPN, dest_qp_num),
    };

    for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
        if (mask & fields[i].bit)
            memcpy((char *)stored + fields[i].offset, (const char *)attr + fields[i].offset,
                   fields[i].size);
    }
    stored->rq_psn &= MAX_24_BITS;
    stored->sq_psn &= MAX_24_BITS;
}

int soft_modify_qp(struct device_qp *qp, const struct ibv_qp_attr *attr, unsigned mask,
                   struct error *error)
{
    struct soft_qp *pair = soft_qp_of(qp);
    enum ibv_qp_state next = mask & IBV_QP_STATE ? attr->qp_state : pair->state;

    mask &= ~ignored_attributes(pair->type);
    if ((mask & IBV_QP_CUR_STATE) && attr->cur_qp_state != pair->state)
        return refuse(error, EINVAL, "cur_qp_state is %s, but the QP is in %s",
                      qp_state_name(attr->cur_qp_state), qp_state_name(pair->state));
    if (check_transition(pair, next, mask, error) < 0 || check_ranges(attr, mask, error) < 0 ||
        check_addresses(pair->device, attr, mask, error) < 0)
        return -EINVAL;

    store_attributes(&pair->attr, attr, mask);
    if (next == IBV_QPS_SQD && pair->state == IBV_QPS_RTS)
        pair->attr.en_sqd_async_notify =
            (mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) && attr->en_sqd_async_notify;
    soft_enter_state(pair, next);
    return 0;
}
