/*
 * What the data path itself asks of a QP's device. Where that would block it is a context_job, and
 * the client's next request waits for it.
 */
#pragma once

#include "daemon/datapath/queues.h"

/* Moves the QP to ERR on its device. From inside a device's callback only if the device blocks. */
void qp_force_error(struct qp *qp, const char *cause);
/* For a device that blocks: finds out whether it has stopped the QP. */
void qp_query_later(struct qp *qp, const char *cause);
/* Drops a command that has not started. */
void qp_command_cancel(struct qp *qp);
