/* What happens when a QP enters a state, and how its holders hear of it. */
#pragma once

#include "daemon/device/software/link.h"

/* Sets the state, and starts what follows from it. Queues are flushed later, in the QP's turns. */
void soft_enter_state(struct soft_qp *qp, enum ibv_qp_state state);

/* Moves a QP to ERR or SQE because of `fault`, unless it is there already. */
void soft_fail_qp(struct soft_qp *qp, enum ibv_qp_state state, const struct soft_fault *fault);

/* Raises an event for each holder. `fault` may be NULL. */
void soft_raise_qp_event(const struct soft_qp *qp, enum ibv_event_type type,
                         const struct soft_fault *fault);

/* Adds a completion of `qp` to `cq`; if the CQ has overrun, the QP fails. */
void soft_complete(struct soft_qp *qp, struct device_cq *cq, struct device_wc *completion);

/* Flushes the receive that the QP had taken from an SRQ, if it has one. */
void soft_flush_claim(struct soft_qp *qp);

/* Has the send queue start again at its oldest request. */
static inline void soft_rewind(struct soft_qp *qp)
{
    qp->next_send = fifo_first(&qp->sends);
    qp->sends_in_flight = 0;
    soft_transfer_rewind(&qp->transfer);
}
