/* The rules for work requests, which the library applies at once and the daemon applies again. */
#pragma once

#include "util/macros.h"

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>

enum work_trait {
    /* The types of QP that take it. */
    WORK_ON_RC = 1 << 0, /* and XRC */
    WORK_ON_UC = 1 << 1,
    WORK_ON_UD = 1 << 2,

    WORK_RECEIVED = 1 << 3,    /* it completes a receive at the responder */
    WORK_IMMEDIATE = 1 << 4,   /* `immediate` is data for that completion */
    WORK_INVALIDATES = 1 << 5, /* `immediate` is an rkey */
    WORK_READS = 1 << 6,       /* the answer lands in its SGEs */
    WORK_ATOMIC = 1 << 7,      /* fetch-and-add or compare-and-swap: it returns the old 8 bytes */
    WORK_LOCAL = 1 << 8,       /* nothing is sent, and it has no SGEs */
};

#define WORK_CONNECTED (WORK_ON_RC | WORK_ON_UC)
#define WORK_ANYWHERE (WORK_CONNECTED | WORK_ON_UD)
#define WORK_FLAGS (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE)

struct work_opcode {
    const char *name;
    uint8_t completion; /* enum ibv_wc_opcode, at the requester */
    uint8_t right;      /* the IBV_ACCESS_REMOTE_* that its rkey needs; 0 if it has none */
    uint16_t traits;
    uint16_t extended; /* the IBV_QP_EX_WITH_* that asks for it */
};

#define WORK_ROW(opcode, completion, right, traits)                                                \
    [IBV_WR_##opcode] = {#opcode, IBV_WC_##completion, right, traits, IBV_QP_EX_WITH_##opcode}

/*
 * Every opcode that verbsd knows. One without traits is not offered. A row also makes the drop-in's
 * ibv_create_qp_ex() accept it, so it needs its ibv_wr_*() in client/compat/ibverbs/post.c.
 */
static const struct work_opcode work_opcodes[] = {
    WORK_ROW(SEND, SEND, 0, WORK_ANYWHERE | WORK_RECEIVED),
    WORK_ROW(SEND_WITH_IMM, SEND, 0, WORK_ANYWHERE | WORK_RECEIVED | WORK_IMMEDIATE),
    WORK_ROW(SEND_WITH_INV, SEND, 0, WORK_CONNECTED | WORK_RECEIVED | WORK_INVALIDATES),
    WORK_ROW(RDMA_WRITE, RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE, WORK_CONNECTED),
    WORK_ROW(RDMA_WRITE_WITH_IMM, RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE,
             WORK_CONNECTED | WORK_RECEIVED | WORK_IMMEDIATE),
    WORK_ROW(RDMA_READ, RDMA_READ, IBV_ACCESS_REMOTE_READ, WORK_ON_RC | WORK_READS),
    WORK_ROW(ATOMIC_CMP_AND_SWP, COMP_SWAP, IBV_ACCESS_REMOTE_ATOMIC,
             WORK_ON_RC | WORK_READS | WORK_ATOMIC),
    WORK_ROW(ATOMIC_FETCH_AND_ADD, FETCH_ADD, IBV_ACCESS_REMOTE_ATOMIC,
             WORK_ON_RC | WORK_READS | WORK_ATOMIC),
    WORK_ROW(LOCAL_INV, LOCAL_INV, 0, WORK_CONNECTED | WORK_LOCAL | WORK_INVALIDATES),
    WORK_ROW(BIND_MW, BIND_MW, 0, WORK_CONNECTED | WORK_LOCAL),
    WORK_ROW(TSO, SEND, 0, 0),
};

/* Takes any value. */
static inline struct work_opcode work_opcode(unsigned opcode)
{
    return opcode < ARRAY_SIZE(work_opcodes) && work_opcodes[opcode].name
               ? work_opcodes[opcode]
               : (struct work_opcode){"unknown", IBV_WC_SEND};
}

/* Whether it has any of the traits. */
static inline bool work_is(unsigned opcode, unsigned traits)
{
    return opcode < ARRAY_SIZE(work_opcodes) && (work_opcodes[opcode].traits & traits);
}

/* The WORK_ON_* of a type of QP; 0 for one that is not offered. */
static inline unsigned work_transport(unsigned type)
{
    if (type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND || type == IBV_QPT_XRC_RECV)
        return WORK_ON_RC;
    if (type == IBV_QPT_UC)
        return WORK_ON_UC;
    return type == IBV_QPT_UD ? WORK_ON_UD : 0;
}

/* Whether a QP in `state` takes sends. Every state but RESET takes receives. */
static inline bool work_state_takes_sends(unsigned state)
{
    return state >= IBV_QPS_RTS;
}

/* `count` is the number of SGEs, or of bytes with IBV_SEND_INLINE. */
static inline bool work_send_is_valid(enum ibv_qp_type type, const struct ibv_qp_cap *cap,
                                      unsigned opcode, unsigned flags, uint64_t count)
{
    if (!work_is(opcode, work_transport(type)) || (flags & ~WORK_FLAGS))
        return false;
    if (flags & IBV_SEND_INLINE)
        return !work_is(opcode, WORK_READS) && count <= cap->max_inline_data;
    return count <= cap->max_send_sge;
}

const char *wr_opcode_name(unsigned opcode);
/* For a request that is not valid: writes the cause, and gives -EINVAL or -EOPNOTSUPP. */
int work_send_fault(enum ibv_qp_type type, const struct ibv_qp_cap *cap, unsigned opcode,
                    unsigned flags, uint64_t count, char *text, size_t size);
