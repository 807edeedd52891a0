#include "daemon/datapath/qp_command.h"

#include "daemon/datapath/failure.h"

#include <stdlib.h>
#include <string.h>

static int move_to_error(struct qp *qp)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
    struct error unused;

    return qp->object.context->ops->modify_qp(qp->hw, &attr, IBV_QP_STATE, &unused);
}

static void on_work(struct context_job *job)
{
    struct qp *qp = container_of(job, struct qp, command.job);
    struct ibv_qp_attr attr;
    struct error unused;

    qp->command.found_state = IBV_QPS_UNKNOWN;
    if (qp->command.kind == QP_COMMAND_STOP)
        move_to_error(qp);
    else if (qp->object.context->ops->query_qp(qp->hw, &attr, &unused) == 0)
        qp->command.found_state = attr.qp_state;
}

static void on_done(struct context_job *job)
{
    struct qp *qp = container_of(job, struct qp, command.job);

    if (qp->command.found_state == IBV_QPS_ERR || qp->command.found_state == IBV_QPS_SQE)
        qp_set_state(qp, qp->command.found_state, qp->command.cause);
    qp_command_cancel(qp);
}

void qp_command_cancel(struct qp *qp)
{
    if (qp->command.kind == QP_COMMAND_NONE)
        return;
    if (qp->command.kind == QP_COMMAND_STOP)
        context_resume(qp->object.context);
    list_remove(&qp->command.job.link);
    free(qp->command.cause);
    memset(&qp->command, 0, sizeof(qp->command));
    qp->object.client->lane->qp_commands--;
}

static void submit(struct qp *qp, bool stops)
{
    qp->object.client->lane->qp_commands++;
    qp->command.kind = stops ? QP_COMMAND_STOP : QP_COMMAND_QUERY;
    qp->command.job = (struct context_job){.work = on_work, .done = on_done};
    /* A stop must not undo a reset that the client has asked for meanwhile. */
    context_submit(qp->object.context, &qp->command.job, stops);
}

/* One that its device would not destroy has no owner, and goes when its context is closed. */
static bool is_abandoned(const struct qp *qp)
{
    return !qp->object.owner.to;
}

void qp_query_later(struct qp *qp, const char *cause)
{
    if (qp->command.kind != QP_COMMAND_NONE || is_abandoned(qp))
        return;
    qp->command.cause = strdup(cause);
    submit(qp, false);
}

void qp_force_error(struct qp *qp, const char *cause)
{
    if (!qp->object.context->device->blocks) {
        if (move_to_error(qp) == 0)
            qp_set_state(qp, IBV_QPS_ERR, cause);
        return;
    }
    if (qp->command.kind == QP_COMMAND_STOP || is_abandoned(qp))
        return;
    qp_command_cancel(qp);
    /* From now on, so that the device flushes earlier work before the next poll. */
    context_pause(qp->object.context);
    submit(qp, true);
    qp_set_state(qp, IBV_QPS_ERR, cause);
}
