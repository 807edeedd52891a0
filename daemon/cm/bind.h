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
/* Whether soft0 serves this address for a client that has the host's devices too. */
static inline bool cm_prefers_soft(const union cm_address *address)
{
    return cm_address_is_loopback(address) || cm_address_is_wildcard(address);
}
