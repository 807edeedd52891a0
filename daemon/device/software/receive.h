/*
 * Receive queues, a QP's own and shared ones. Where a function takes both, `srq` is the SRQ that
 * the message is for, or NULL for the QP's own queue.
 */
#pragma once

#include "daemon/device/software/link.h"

SOFT_OPERATION(create_srq);
SOFT_OPERATION(set_srq_limit);
SOFT_OPERATION(query_srq);
SOFT_OPERATION(destroy_srq);
SOFT_OPERATION(post_recv);
SOFT_OPERATION(post_srq_recv);

/* The receive that the next message goes into, or NULL if the daemon has none either. */
const struct soft_receive *soft_next_receive(struct soft_qp *qp, struct soft_srq *srq);

/* Finds room for `length` bytes in a receive. Returns the status for its completion. */
enum ibv_wc_status soft_open_receive(const struct device_pd *pd, const struct soft_receive *receive,
                                     uint64_t length, struct soft_spans *spans,
                                     struct soft_fault *fault);

/* Keeps that receive from the SRQ's other QPs until it is completed. False if memory ran out. */
bool soft_claim_receive(struct soft_qp *qp, struct soft_srq *srq);

/* Completes that receive, and fills in the wr_id and the qp_num. */
void soft_complete_receive(struct soft_qp *qp, struct soft_srq *srq, struct device_wc *completion);

/* Flushes one receive of a QP in ERR. False if there was none. */
bool soft_flush_receive(struct soft_qp *qp);

static inline struct device_pd *soft_receiving_pd(const struct soft_qp *qp,
                                                  const struct soft_srq *srq)
{
    return srq ? srq->pd : qp->pd;
}
