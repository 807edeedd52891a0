#include "proto/names.h"

#include "proto/handle.h"
#include "util/macros.h"

#include "proto/verbsd.pb-c.h"
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdio.h>

#define NAMED(prefix, name) [prefix##name] = #name
#define LOOK_UP(names, value)                                                                      \
    ((value) < ARRAY_SIZE(names) && (names)[value] ? (names)[value] : "unknown")

#define CHECK_KIND(KIND, ...)                                                                      \
    static_assert((int)KIND_##KIND == VERBSD__KIND__KIND_##KIND, "differs from verbsd.proto");
KINDS(CHECK_KIND)

#define KIND_ROW(KIND, name, label, on_device, ...) {name, label, name "s", on_device},

static const struct {
    const char *name, *label, *quota_name;
    bool on_device;
} kinds[KIND_COUNT] = {{"unknown", "unknown object", "unknown", false}, KINDS(KIND_ROW)};

const char *kind_name(unsigned kind)
{
    return kinds[kind < KIND_COUNT ? kind : KIND_NONE].name;
}

const char *kind_label(unsigned kind)
{
    return kinds[kind < KIND_COUNT ? kind : KIND_NONE].label;
}

const char *kind_quota_name(unsigned kind)
{
    return kinds[kind < KIND_COUNT ? kind : KIND_NONE].quota_name;
}

bool kind_is_on_device(unsigned kind)
{
    return kind < KIND_COUNT && kinds[kind].on_device;
}

const char *wc_opcode_name(unsigned opcode)
{
    static const char *const names[] = {
        NAMED(IBV_WC_, SEND),      NAMED(IBV_WC_, RDMA_WRITE), NAMED(IBV_WC_, RDMA_READ),
        NAMED(IBV_WC_, COMP_SWAP), NAMED(IBV_WC_, FETCH_ADD),  NAMED(IBV_WC_, BIND_MW),
        NAMED(IBV_WC_, LOCAL_INV), NAMED(IBV_WC_, RECV),       NAMED(IBV_WC_, RECV_RDMA_WITH_IMM),
    };

    return LOOK_UP(names, opcode);
}

#define STATUS(name, meaning) [IBV_WC_##name] = {#name, meaning}

static const struct {
    const char *name, *meaning;
} statuses[] = {
    STATUS(SUCCESS, "the request succeeded"),
    STATUS(LOC_LEN_ERR, "the message is longer than the receive buffer or the port allows"),
    STATUS(LOC_QP_OP_ERR, "the request does not suit the QP"),
    STATUS(LOC_EEC_OP_ERR, "the request does not suit the end-to-end context"),
    STATUS(LOC_PROT_ERR, "a local buffer is outside its MR, or the MR lacks the access"),
    STATUS(WR_FLUSH_ERR, "the request was flushed because the QP is in error"),
    STATUS(MW_BIND_ERR, "the window could not be bound or invalidated"),
    STATUS(BAD_RESP_ERR, "the peer's response was malformed"),
    STATUS(LOC_ACCESS_ERR, "an incoming write with immediate broke the local access rights"),
    STATUS(REM_INV_REQ_ERR, "the peer found the request invalid"),
    STATUS(REM_ACCESS_ERR, "the peer refused the rkey, the range or the access"),
    STATUS(REM_OP_ERR, "the peer could not complete the request"),
    STATUS(RETRY_EXC_ERR, "the peer did not answer within the retry count"),
    STATUS(RNR_RETRY_EXC_ERR, "the peer posted no receive within the RNR retry count"),
    STATUS(LOC_RDD_VIOL_ERR, "the reliable datagram domain does not match"),
    STATUS(REM_INV_RD_REQ_ERR, "the peer found the reliable datagram request invalid"),
    STATUS(REM_ABORT_ERR, "the peer aborted the request"),
    STATUS(INV_EECN_ERR, "the end-to-end context number is invalid"),
    STATUS(INV_EEC_STATE_ERR, "the end-to-end context is in the wrong state"),
    STATUS(FATAL_ERR, "the device had a fatal error"),
    STATUS(RESP_TIMEOUT_ERR, "the response timed out"),
    STATUS(GENERAL_ERR, "the device gave no cause"),
};

const char *wc_status_name(unsigned status)
{
    return status < ARRAY_SIZE(statuses) ? statuses[status].name : "unknown";
}

const char *wc_status_meaning(unsigned status)
{
    return status < ARRAY_SIZE(statuses) ? statuses[status].meaning : "the status is unknown";
}

const char *qp_state_name(unsigned state)
{
    static const char *const names[] = {
        NAMED(IBV_QPS_, RESET), NAMED(IBV_QPS_, INIT), NAMED(IBV_QPS_, RTR), NAMED(IBV_QPS_, RTS),
        NAMED(IBV_QPS_, SQD),   NAMED(IBV_QPS_, SQE),  NAMED(IBV_QPS_, ERR),
    };

    return LOOK_UP(names, state);
}

const char *qp_type_name(unsigned type)
{
    static const char *const names[] = {
        NAMED(IBV_QPT_, RC),         NAMED(IBV_QPT_, UC),       NAMED(IBV_QPT_, UD),
        NAMED(IBV_QPT_, RAW_PACKET), NAMED(IBV_QPT_, XRC_SEND), NAMED(IBV_QPT_, XRC_RECV),
    };

    return LOOK_UP(names, type);
}

const char *event_type_name(unsigned type)
{
    static const char *const names[] = {
        NAMED(IBV_EVENT_, CQ_ERR),
        NAMED(IBV_EVENT_, QP_FATAL),
        NAMED(IBV_EVENT_, QP_REQ_ERR),
        NAMED(IBV_EVENT_, QP_ACCESS_ERR),
        NAMED(IBV_EVENT_, COMM_EST),
        NAMED(IBV_EVENT_, SQ_DRAINED),
        NAMED(IBV_EVENT_, PATH_MIG),
        NAMED(IBV_EVENT_, PATH_MIG_ERR),
        NAMED(IBV_EVENT_, DEVICE_FATAL),
        NAMED(IBV_EVENT_, PORT_ACTIVE),
        NAMED(IBV_EVENT_, PORT_ERR),
        NAMED(IBV_EVENT_, LID_CHANGE),
        NAMED(IBV_EVENT_, PKEY_CHANGE),
        NAMED(IBV_EVENT_, SM_CHANGE),
        NAMED(IBV_EVENT_, SRQ_ERR),
        NAMED(IBV_EVENT_, SRQ_LIMIT_REACHED),
        NAMED(IBV_EVENT_, QP_LAST_WQE_REACHED),
        NAMED(IBV_EVENT_, CLIENT_REREGISTER),
        NAMED(IBV_EVENT_, GID_CHANGE),
        NAMED(IBV_EVENT_, WQ_FATAL),
    };

    return LOOK_UP(names, type);
}

const char *port_state_name(unsigned state)
{
    static const char *const names[] = {
        NAMED(IBV_PORT_, NOP),   NAMED(IBV_PORT_, DOWN),   NAMED(IBV_PORT_, INIT),
        NAMED(IBV_PORT_, ARMED), NAMED(IBV_PORT_, ACTIVE), NAMED(IBV_PORT_, ACTIVE_DEFER),
    };

    return LOOK_UP(names, state);
}

#define FLAG(set, name)                                                                            \
    {                                                                                              \
        FLAGS_##set, name, #name                                                                   \
    }

static const struct {
    enum flag_set set;
    uint32_t bit;
    const char *name;
} flag_names[] = {
    FLAG(ACCESS, IBV_ACCESS_LOCAL_WRITE),
    FLAG(ACCESS, IBV_ACCESS_REMOTE_WRITE),
    FLAG(ACCESS, IBV_ACCESS_REMOTE_READ),
    FLAG(ACCESS, IBV_ACCESS_REMOTE_ATOMIC),
    FLAG(ACCESS, IBV_ACCESS_MW_BIND),
    FLAG(ACCESS, IBV_ACCESS_ZERO_BASED),
    FLAG(ACCESS, IBV_ACCESS_ON_DEMAND),
    FLAG(ACCESS, IBV_ACCESS_HUGETLB),
    FLAG(ACCESS, IBV_ACCESS_RELAXED_ORDERING),
    FLAG(SEND, IBV_SEND_FENCE),
    FLAG(SEND, IBV_SEND_SIGNALED),
    FLAG(SEND, IBV_SEND_SOLICITED),
    FLAG(SEND, IBV_SEND_INLINE),
    FLAG(SEND, IBV_SEND_IP_CSUM),
    FLAG(WC, IBV_WC_GRH),
    FLAG(WC, IBV_WC_WITH_IMM),
    FLAG(WC, IBV_WC_IP_CSUM_OK),
    FLAG(WC, IBV_WC_WITH_INV),
    FLAG(QP_ATTR, IBV_QP_STATE),
    FLAG(QP_ATTR, IBV_QP_CUR_STATE),
    FLAG(QP_ATTR, IBV_QP_EN_SQD_ASYNC_NOTIFY),
    FLAG(QP_ATTR, IBV_QP_ACCESS_FLAGS),
    FLAG(QP_ATTR, IBV_QP_PKEY_INDEX),
    FLAG(QP_ATTR, IBV_QP_PORT),
    FLAG(QP_ATTR, IBV_QP_QKEY),
    FLAG(QP_ATTR, IBV_QP_AV),
    FLAG(QP_ATTR, IBV_QP_PATH_MTU),
    FLAG(QP_ATTR, IBV_QP_TIMEOUT),
    FLAG(QP_ATTR, IBV_QP_RETRY_CNT),
    FLAG(QP_ATTR, IBV_QP_RNR_RETRY),
    FLAG(QP_ATTR, IBV_QP_RQ_PSN),
    FLAG(QP_ATTR, IBV_QP_MAX_QP_RD_ATOMIC),
    FLAG(QP_ATTR, IBV_QP_ALT_PATH),
    FLAG(QP_ATTR, IBV_QP_MIN_RNR_TIMER),
    FLAG(QP_ATTR, IBV_QP_SQ_PSN),
    FLAG(QP_ATTR, IBV_QP_MAX_DEST_RD_ATOMIC),
    FLAG(QP_ATTR, IBV_QP_PATH_MIG_STATE),
    FLAG(QP_ATTR, IBV_QP_CAP),
    FLAG(QP_ATTR, IBV_QP_DEST_QPN),
    FLAG(QP_ATTR, IBV_QP_RATE_LIMIT),
};

const char *flags_text(enum flag_set set, uint32_t flags, char *text, size_t size)
{
    size_t used = 0;

    for (size_t i = 0; i < ARRAY_SIZE(flag_names) && used < size; i++) {
        if (flag_names[i].set != set || !(flags & flag_names[i].bit))
            continue;
        used += snprintf(text + used, size - used, "%s%s", used ? "|" : "", flag_names[i].name);
        flags &= ~flag_names[i].bit;
    }
    if ((flags || !used) && used < size)
        snprintf(text + used, size - used, "%s%#x", used ? "|" : "", flags);
    return text;
}
