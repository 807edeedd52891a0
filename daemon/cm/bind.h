/* A request about one id, on its way to the id's connection manager. */
#pragma once

#include "daemon/cm/objects.h"
#include "daemon/verbs/call.h"

struct cm_operation;

/* May run on a worker. */
typedef int cm_action(struct cm_socket *socket, struct cm_operation *operation,
                      struct error *error);

struct cm_operation {
    struct cm_id *id;
    cm_action *action;        /* NULL if binding is all that there is to do */
    bool on_every_socket;     /* not only on the one that connects */
    enum cm_state next_state; /* CM_IDLE to stay as it is */
    /* Optional. On the loop, after a success. */
    void (*conclude)(struct call *call, const struct cm_operation *operation);

    /* An idle id is first bound to `source`, if that is set. */
    union cm_address source, destination;
    int option, number;
    unsigned mask;
    union {
        struct cm_param param;
        struct ibv_qp_attr attr;
    };

    enum cm_state former_state;
    struct cm_binding *binding;
};

/*
 * Gives the idle id of the operation in call->subject its sockets, and binds them. Then it calls
 * `then`, with the result.
 */
int cm_bind(struct call *call, call_finish *then);
/* Which of a bound id's sockets serves `destination`. */
struct cm_socket *cm_choose_socket(const struct cm_id *id, const union cm_address *destination);
