/* What the files about QPs share. */
#pragma once

#include "daemon/datapath/queues.h"

/* Moves the QP's last completions to its CQs, and drops them from those that have no Ring. */
void qp_purge_completions(struct qp *qp);

bool multicast_is_attached(const struct qp *qp);
/* On the device only, so a worker may call it. multicast_forget_detached() must follow. */
int multicast_detach_all(struct qp *qp, struct error *error);
/* In the daemon only. */
void multicast_forget_detached(struct qp *qp);
void multicast_forget_all(struct qp *qp);
