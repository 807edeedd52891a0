/*
 * Receive queues, a QP's own and shared ones. Where a function takes both, `srq` is the SRQ that
 * the message is for, or NULL for the QP's own queue.
 */
#pragma once

#include "daemon/device/soft/queues.h"
#include "daemon/device/soft/spans.h"

int soft_create_srq(const struct device_srq_attr *attr, void *user, struct device_srq **srq,
                    struct error *error);
int soft_set_srq_limit(struct device_srq *srq, uint32_t limit, struct error *error);
int soft_query_srq(struct device_srq *srq, struct ibv_srq_attr *attr, struct error *error);
int soft_destroy_srq(struct device_srq *srq, struct error *error);
int soft_post_recv(struct device_qp *qp, const struct device_recv_wr *wr, struct error *error);
int soft_post_srq_recv(struct device_srq *srq, const struct device_recv_wr *wr,
                       struct error *error);

/* The receive that the next message goes into, or NULL if the daemon has none either. */
const struct soft_receive *soft_next_receive(struct soft_qp *qp, struct soft_srq *srq);

/* Finds room for `length` bytes in a receive. Returns the status for its completion. */
enum ibv_wc_status soft_open_receive(const struct device_pd *pd, const struct soft_receive *receive,
                                     uint64_t length, struct soft_spans *spans,
                                     struct soft_fault *fault);

/* Keeps that receive from the SRQ's other QPs until it is completed. False if memory ran out. */
bool soft_claim_receive(struct soft_qp *qp, struct soft_srq *srq);

/* Completes that receive. `wc` needs no wr_id and no qp_num. */
void soft_complete_receive(struct soft_qp *qp, struct soft_srq *srq, struct ibv_wc *wc,
                           bool solicited, const char *reason);

/* Flushes one receive of a QP in ERR. False if there was none. */
bool soft_flush_receive(struct soft_qp *qp);

static inline struct device_pd *soft_receiving_pd(const struct soft_qp *qp,
                                                  const struct soft_srq *srq)
{
    return srq ? srq->pd : qp->pd;
}
