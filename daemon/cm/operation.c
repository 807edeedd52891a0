#include "daemon/cm/operation.h"

#include <stdlib.h>

static int end(struct call *call, int result)
{
    free(call->subject);
    return result;
}

static int act_on_host(struct call *call)
{
    struct cm_operation *operation = call->subject;

    return operation->action(operation->id->host, operation, &call->error);
}

static int conclude(struct call *call, int result)
{
    struct cm_operation *operation = call->subject;
    struct cm_id *id = operation->id;

    cm_id_lend_host(id, false);
    if (result < 0) {
        id->state = operation->former_state;
        return end(call, result);
    }
    if (id->socket && id->state != CM_FAILED)
        id->socket->ops->get_route(id->socket, &id->route);
    if (operation->conclude)
        operation->conclude(call, operation);
    return end(call, 0);
}

static int act(struct call *call, int result)
{
    struct cm_operation *operation = call->subject;
    struct cm_id *id = operation->id;

    if (result < 0 || !operation->action)
        return end(call, result);
    if (id->soft && id->host && operation->destination.any.sa_family != AF_UNSPEC)
        id->socket = cm_prefers_soft(&operation->destination) ? id->soft : id->host;

    /* soft0 answers from inside the action, so the state must be ahead of it. */
    operation->former_state = id->state;
    if (operation->next_state != CM_IDLE)
        id->state = operation->next_state;
    if (id->soft && (operation->on_every_socket || id->socket == id->soft))
        result = operation->action(id->soft, operation, &call->error);
    if (result < 0 || !id->host || (!operation->on_every_socket && id->socket != id->host))
        return conclude(call, result);
    cm_id_lend_host(id, true);
    return call_run(call, true, act_on_host, conclude);
}

int cm_operation_start(struct call *call, const struct cm_operation *operation)
{
    struct cm_operation *copy = malloc(sizeof(*copy));

    if (!copy)
        return refuse_no_memory(&call->error);
    *copy = *operation;
    call->subject = copy;
    if (copy->id->state == CM_IDLE && copy->source.any.sa_family != AF_UNSPEC)
        return cm_bind(call, act);
    return act(call, 0);
}
