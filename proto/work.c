#include "proto/work.h"

#include "proto/names.h"

#include <inttypes.h>
#include <stdio.h>

const char *wr_opcode_name(unsigned opcode)
{
    return work_opcode(opcode).name;
}

int work_send_fault(enum ibv_qp_type type, const struct ibv_qp_cap *cap, unsigned opcode,
                    unsigned flags, uint64_t count, char *text, size_t size)
{
    if (opcode == IBV_WR_TSO || (flags & IBV_SEND_IP_CSUM)) {
        snprintf(text, size, "%s is not offered",
                 opcode == IBV_WR_TSO ? "IBV_WR_TSO" : "IBV_SEND_IP_CSUM");
        return -EOPNOTSUPP;
    }
    if (!work_is(opcode, work_transport(type)))
        snprintf(text, size, "%s QPs do not take opcode %u (%s)", qp_type_name(type), opcode,
                 wr_opcode_name(opcode));
    else if (flags & ~WORK_FLAGS)
        snprintf(text, size, "send flags %#x are unknown", flags & ~WORK_FLAGS);
    else if (!(flags & IBV_SEND_INLINE))
        snprintf(text, size, "the request has %" PRIu64 " SGEs; the QP's max_send_sge is %u", count,
                 cap->max_send_sge);
    else if (work_is(opcode, WORK_READS))
        snprintf(text, size, "%s cannot be inline", wr_opcode_name(opcode));
    else
        snprintf(text, size,
                 "the request has %" PRIu64 " inline bytes; the QP's max_inline_data is %u", count,
                 cap->max_inline_data);
    return -EINVAL;
}
