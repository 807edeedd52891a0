/* Which QPs have something to do. All others, waiting ones included, cost no time. */
#pragma once

#include "daemon/device/soft/queues.h"

void soft_make_ready(struct soft_qp *qp);
void soft_make_idle(struct soft_qp *qp);

/* Lets the peer try again, if it is waiting for `qp`. */
void soft_wake_peer(const struct soft_qp *qp);
/* Lets up to `count` of the senders that wait for this SRQ try again. */
void soft_wake_srq_waiters(struct soft_srq *srq, unsigned count);

/*
 * Notes that the first send cannot go on. Returns false once it has waited for `patience_ns`, which
 * may be UINT64_MAX. The time counts from the first call with this `wait`.
 */
bool soft_keep_waiting(struct soft_qp *qp, enum soft_wait wait, uint64_t patience_ns);
void soft_stop_waiting(struct soft_qp *qp);
