#include "daemon/datapath/failure.h"

#include "daemon/core/activity.h"
#include "daemon/datapath/heat.h"
#include "proto/names.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct failure {
    struct list link;
    uint64_t cq, wr_id;
    uint32_t qp_num, status;
    struct error reason;
};

static void remember(struct lane *lane, const struct cq *cq,
                     const struct ring_completion *completion, const char *reason)
{
    struct failure *failure;

    if (lane->failure_count == MAX_REMEMBERED_FAILURES) {
        failure = container_of(lane->failures.previous, struct failure, link);
        list_remove(&failure->link);
    } else if ((failure = malloc(sizeof(*failure)))) {
        lane->failure_count++;
    } else {
        return; /* `explain` falls back on the meaning of the status */
    }
    failure->cq = cq->object.handle;
    failure->wr_id = completion->wr_id;
    failure->qp_num = completion->qp_num;
    failure->status = completion->status;
    error_format(&failure->reason, "%s", reason);
    list_prepend(&lane->failures, &failure->link);
}

void failure_record(struct work_queue *queue, const struct cq *cq,
                    const struct ring_completion *completion, const char *reason)
{
    struct qp *qp = work_queue_qp(queue);
    char text[ERROR_TEXT_SIZE + 96];

    if (!reason)
        reason = wc_status_meaning(completion->status);
    cq->object.context->use->failures++;
    remember(cq->object.client->lane, cq, completion, reason);
    if (qp && !qp->error_cause)
        qp->error_cause = strdup(reason);
    snprintf(text, sizeof(text), "%s with wr_id %#" PRIx64 " completed with %s: %s",
             wc_opcode_name(completion->opcode), completion->wr_id,
             wc_status_name(completion->status), reason);
    activity_failed(queue->owner, text);
}

void failure_explain(const struct cq *cq, const Verbsd__Explain *request, struct error *answer)
{
    uint32_t *number = keymap_find(&cq->object.context->qps, request->qp_num);
    const char *cause = number ? container_of(number, struct qp, number)->error_cause : NULL;

    list_for_each (failure, &cq->object.client->lane->failures, struct failure, link) {
        if (failure->cq == cq->object.handle && failure->wr_id == request->wr_id &&
            failure->qp_num == request->qp_num && failure->status == request->status) {
            *answer = failure->reason;
            return;
        }
    }
    if (cause && request->status == IBV_WC_WR_FLUSH_ERR)
        error_format(answer, "flushed because QP %u is in error: %s", request->qp_num, cause);
    else if (cause && request->status != IBV_WC_SUCCESS)
        error_format(answer, "%s", cause);
    else
        error_format(answer, "%s", wc_status_meaning(request->status));
}

void failures_forget(struct lane *lane)
{
    while (!list_is_empty(&lane->failures))
        free(container_of(list_shift(&lane->failures), struct failure, link));
    lane->failure_count = 0;
}

static void show_state(struct work_queue *queue, enum ibv_qp_state state)
{
    if (queue->memory.ring.header)
        atomic_store_explicit(&queue->memory.ring.header->qp_state, state, memory_order_relaxed);
}

void qp_set_state(struct qp *qp, enum ibv_qp_state state, const char *cause)
{
    qp->state = state;
    show_state(&qp->send, state);
    show_state(&qp->recv, state);
    if (state != IBV_QPS_ERR && state != IBV_QPS_SQE) {
        free(qp->error_cause);
        qp->error_cause = NULL;
    } else if (cause && !qp->error_cause) {
        qp->error_cause = strdup(cause);
    }
    /* Receives that wait in the ring are to be flushed too. */
    if (state == IBV_QPS_ERR)
        work_queue_heat(&qp->recv);
}
