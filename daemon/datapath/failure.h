/* Remembers why completions failed and QPs went into error, for `explain`. */
#pragma once

#include "daemon/datapath/queues.h"
#include "proto/verbsd.pb-c.h"

#define MAX_REMEMBERED_FAILURES 64

/* For a failed completion of `queue` that is no flush. `reason` may be NULL. */
void failure_record(struct work_queue *queue, const struct cq *cq,
                    const struct ring_completion *completion, const char *reason);
void failure_explain(const struct cq *cq, const Verbsd__Explain *request, struct error *answer);
void failures_forget(struct lane *lane);

/* Tells the client's side of the rings. `cause` may be NULL; the first one of an error is kept. */
void qp_set_state(struct qp *qp, enum ibv_qp_state state, const char *cause);
