/* What a QP does with the requests and the datagrams that a link brings it. */
#pragma once

#include "daemon/device/software/link.h"

/*
 * Acts on a segment at an RC, UC or XRC QP that can receive. After SOFT_PARTLY_DONE, and after
 * SOFT_WAITING once the transfer's slot is woken, bring it again, if the QP still can. An atomic
 * operation leaves what it found in the transfer. SOFT_FAILED has failed a reliable QP.
 */
enum soft_outcome soft_respond(struct soft_qp *qp, struct soft_segment *segment);

/* Delivers a whole datagram, whose bytes the daemon has mapped, or loses it. `qp` may be NULL. */
bool soft_receive_datagram(struct soft_qp *qp, const struct soft_segment *segment, uint32_t qkey);

/* What a copy that is not done means for a requester, if the cause is in its own memory. */
enum soft_outcome soft_copy_outcome(struct soft_result *result, enum copy_status status);
