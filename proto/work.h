/* The rules for work requests that the library applies at once, and the daemon applies again. */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stddef.h>

#define WORK_BIT(opcode) (1U << (opcode))
#define WORK_SENDS (WORK_BIT(IBV_WR_SEND) | WORK_BIT(IBV_WR_SEND_WITH_IMM))
#define WORK_WRITES (WORK_BIT(IBV_WR_RDMA_WRITE) | WORK_BIT(IBV_WR_RDMA_WRITE_WITH_IMM))
#define WORK_ATOMICS (WORK_BIT(IBV_WR_ATOMIC_CMP_AND_SWP) | WORK_BIT(IBV_WR_ATOMIC_FETCH_AND_ADD))
#define WORK_READS (WORK_BIT(IBV_WR_RDMA_READ) | WORK_ATOMICS)
#define WORK_LOCAL (WORK_BIT(IBV_WR_LOCAL_INV) | WORK_BIT(IBV_WR_BIND_MW))
#define WORK_UNRELIABLE (WORK_SENDS | WORK_WRITES | WORK_LOCAL | WORK_BIT(IBV_WR_SEND_WITH_INV))
#define WORK_FLAGS (IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE)

static inline bool work_is(unsigned opcode, unsigned set)
{
    return opcode < 32 && (WORK_BIT(opcode) & set);
}

static inline unsigned work_opcodes(enum ibv_qp_type type)
{
    if (type == IBV_QPT_UD)
        return WORK_SENDS;
    return type == IBV_QPT_UC ? WORK_UNRELIABLE : WORK_UNRELIABLE | WORK_READS;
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
    if (!work_is(opcode, work_opcodes(type)) || (flags & ~WORK_FLAGS))
        return false;
    if (flags & IBV_SEND_INLINE)
        return !work_is(opcode, WORK_READS) && count <= cap->max_inline_data;
    return count <= cap->max_send_sge;
}

/* For a request that is not valid: writes the cause, and gives -EINVAL or -EOPNOTSUPP. */
int work_send_fault(enum ibv_qp_type type, const struct ibv_qp_cap *cap, unsigned opcode,
                    unsigned flags, uint64_t count, char *text, size_t size);
