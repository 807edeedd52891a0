/* Send queues: posting to them, and working through them one step at a time. */
#pragma once

#include "daemon/device/soft/queues.h"

/* Work is measured in bytes copied. A step, and each span in it, is worth about this many. */
#define SOFT_STEP_COST 512

int soft_post_send(struct device_qp *qp, const struct device_send_wr *wr, struct error *error);
int soft_post_failure(struct device_qp *qp, uint64_t wr_id, enum ibv_wc_status status,
                      const char *reason);
void soft_ring_send(struct device_qp *qp);

/*
 * Runs or flushes one request, or one slice of it, and adds to `*cost`. Returns whether the QP can
 * take another step at once.
 */
bool soft_step(struct soft_qp *qp, uint64_t *cost);
