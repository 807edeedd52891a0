/* Checks each request against its id's state, and hands it to the connection manager. */
#include "daemon/cm/bind.h"
#include "daemon/cm/cm.h"
#include "daemon/cm/policy.h"
#include "proto/convert.h"

#include <inttypes.h>
#include <limits.h>

#define IN(state) (1U << CM_##state)
#define ANY_STATE (~0U)
#define MAX_ACK_TIMEOUT 31
#define MAX_QP_NUMBER 0xffffff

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
    if (operation->destination.any.sa_family != AF_UNSPEC)
        id->socket = cm_choose_socket(id, &operation->destination);

    /* A software device answers from inside the action, so the state must be ahead of it. */
    operation->former_state = id->state;
    if (operation->next_state != CM_IDLE)
        id->state = operation->next_state;
    for (struct cm_socket *soft = id->soft; soft && result == 0; soft = soft->next)
        if (operation->on_every_socket || id->socket == soft)
            result = operation->action(soft, operation, &call->error);
    if (result < 0 || !id->host || (!operation->on_every_socket && id->socket != id->host))
        return conclude(call, result);
    cm_id_lend_host(id, true);
    return call_run(call, true, act_on_host, conclude);
}

/* Copies `operation`, carries it out, and returns as a handler does. */
static int cm_operation_start(struct call *call, const struct cm_operation *operation)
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

/* `deed` completes "it cannot". */
static int find_in_state(struct call *call, uint64_t handle, unsigned states, const char *deed,
                         struct cm_id **result)
{
    int status = call_find(call, handle, KIND_CM_ID, result);

    if (status < 0)
        return status;
    if ((*result)->state == CM_REMOVED)
        return refuse(&call->error, ENODEV, "the device of id %#" PRIx64 " was removed", handle);
    if (!(states & (1U << (*result)->state)))
        return refuse(&call->error, EINVAL, "id %#" PRIx64 " is in state %s, where it cannot %s",
                      handle, cm_state_name((*result)->state), deed);
    return 0;
}

static int read_address(struct call *call, const Verbsd__CmAddress *message, const char *name,
                        union cm_address *address)
{
    if (!message)
        return refuse(&call->error, EINVAL, "the request has no %s", name);
    if (!cm_address_from_message(message, address))
        return 0;
    if (address->any.sa_family == AF_UNSPEC)
        return refuse(&call->error, EAFNOSUPPORT, "the %s has %zu bytes: it is not IPv4 or IPv6",
                      name, message->ip.len);
    return refuse(&call->error, EINVAL, "port %u does not fit in 16 bits", message->port);
}

static int set_option(struct cm_socket *socket, struct cm_operation *operation, struct error *error)
{
    return socket->ops->set_option(socket, operation->option, operation->number, error);
}

static void keep_option(struct call *call, const struct cm_operation *operation)
{
    operation->id->has_option[operation->option] = true;
    operation->id->options[operation->option] = operation->number;
}

static int check_option(struct call *call, const struct cm_id *id, uint32_t option, uint32_t value)
{
    bool is_early = id->state == CM_IDLE || id->state == CM_BOUND;

    switch (option) {
    case RDMA_OPTION_ID_TOS:
        if (value > UINT8_MAX)
            return refuse(&call->error, EINVAL, "type of service %u does not fit in 8 bits", value);
        return cm_policy_check_tos(call->client, value, &call->error);
    case RDMA_OPTION_ID_ACK_TIMEOUT:
        if (id->space == RDMA_PS_TCP && value <= MAX_ACK_TIMEOUT)
            return 0;
        return refuse(&call->error, EINVAL, "ACK_TIMEOUT is 0 to %d, and only for the TCP space",
                      MAX_ACK_TIMEOUT);
    case RDMA_OPTION_ID_REUSEADDR:
        if (id->state == CM_IDLE || (value && id->state != CM_LISTENING))
            return 0;
        return refuse(&call->error, EINVAL,
                      "REUSEADDR cannot be set on a listener, nor cleared after a bind");
    case RDMA_OPTION_ID_AFONLY:
        return is_early ? 0
                        : refuse(&call->error, EINVAL, "AFONLY must be set before the id is used");
    default:
        return refuse(&call->error, ENOSYS, "option %u is unknown", option);
    }
}

int serve_cm_set_option(struct call *call, const Verbsd__CmSetOption *request)
{
    struct cm_operation operation = {
        .action = set_option, .on_every_socket = true, .conclude = keep_option};
    int result = find_in_state(call, request->id, ANY_STATE, "", &operation.id);

    if (result < 0 ||
        (result = check_option(call, operation.id, request->option, request->value)) < 0)
        return result;
    operation.option = (int)request->option;
    operation.number = (int)request->value;
    if (operation.option == RDMA_OPTION_ID_REUSEADDR || operation.option == RDMA_OPTION_ID_AFONLY)
        operation.number = request->value != 0;
    return cm_operation_start(call, &operation);
}

int serve_cm_bind(struct call *call, const Verbsd__CmBind *request)
{
    struct cm_operation operation = {0};
    int result = find_in_state(call, request->id, IN(IDLE), "be bound", &operation.id);

    if (result == 0)
        result = read_address(call, request->address, "address", &operation.source);
    return result < 0 ? result : cm_operation_start(call, &operation);
}

static int start_listening(struct cm_socket *socket, struct cm_operation *operation,
                           struct error *error)
{
    return socket->ops->listen(socket, operation->number, error);
}

int serve_cm_listen(struct call *call, const Verbsd__CmListen *request)
{
    struct cm_operation operation = {
        .action = start_listening, .on_every_socket = true, .next_state = CM_LISTENING};
    int result = find_in_state(call, request->id, IN(IDLE) | IN(BOUND), "listen", &operation.id);

    if (result < 0)
        return result;
    operation.id->backlog =
        request->backlog ? MIN(request->backlog, CM_MAX_BACKLOG) : CM_MAX_BACKLOG;
    operation.number = (int)operation.id->backlog;
    operation.source.any.sa_family = AF_INET;
    return cm_operation_start(call, &operation);
}

/* An id has room for one event of each type. */
static int check_fetched(struct call *call, const struct cm_id *id, enum rdma_cm_event_type type)
{
    if (!list_is_linked(&id->events[type].link))
        return 0;
    return refuse(&call->error, EBUSY, "fetch the id's %s event before trying again",
                  cm_event_name(type));
}

static int resolve_addr(struct cm_socket *socket, struct cm_operation *operation,
                        struct error *error)
{
    return socket->ops->resolve_addr(socket, &operation->destination, operation->number, error);
}

int serve_cm_resolve_addr(struct call *call, const Verbsd__CmResolve *request)
{
    struct cm_operation operation = {.action = resolve_addr, .next_state = CM_RESOLVING_ADDRESS};
    union cm_address *source = &operation.source, *destination = &operation.destination;
    int result =
        find_in_state(call, request->id, IN(IDLE) | IN(BOUND), "resolve an address", &operation.id);

    if (result == 0)
        result = read_address(call, request->destination, "destination", destination);
    if (result == 0 && request->source)
        result = read_address(call, request->source, "source", source);
    if (result < 0 || (result = check_fetched(call, operation.id, RDMA_CM_EVENT_ADDR_ERROR)) < 0)
        return result;
    if (operation.id->state == CM_BOUND)
        *source = operation.id->route.source;
    else if (!request->source && destination->any.sa_family == AF_INET6)
        source->v6 =
            (struct sockaddr_in6){AF_INET6, .sin6_scope_id = destination->v6.sin6_scope_id};
    else if (!request->source)
        source->any.sa_family = AF_INET;
    if (source->any.sa_family != destination->any.sa_family)
        return refuse(&call->error, EINVAL, "the source and the destination differ in family");
    operation.number = (int)MIN(request->timeout_ms, INT_MAX);
    return cm_operation_start(call, &operation);
}

static int resolve_route(struct cm_socket *socket, struct cm_operation *operation,
                         struct error *error)
{
    return socket->ops->resolve_route(socket, operation->number, error);
}

int serve_cm_resolve_route(struct call *call, const Verbsd__CmResolve *request)
{
    struct cm_operation operation = {.action = resolve_route, .next_state = CM_RESOLVING_ROUTE};
    int result =
        find_in_state(call, request->id, IN(ADDRESS_RESOLVED), "resolve a route", &operation.id);

    if (result < 0 || (result = check_fetched(call, operation.id, RDMA_CM_EVENT_ROUTE_ERROR)) < 0)
        return result;
    operation.number = (int)MIN(request->timeout_ms, INT_MAX);
    return cm_operation_start(call, &operation);
}

static int init_qp_attr(struct cm_socket *socket, struct cm_operation *operation,
                        struct error *error)
{
    enum ibv_qp_state state = operation->attr.qp_state;
    int result = 0;

    if (socket->space == RDMA_PS_UDP && state != IBV_QPS_INIT)
        operation->mask = IBV_QP_STATE | (state == IBV_QPS_RTS ? IBV_QP_SQ_PSN : 0);
    else
        result = socket->ops->init_qp_attr(socket, &operation->attr, &operation->mask, error);
    operation->attr.qp_state = state;
    return result;
}

static void reply_qp_attr(struct call *call, const struct cm_operation *operation)
{
    static struct ibv_qp_attr attr;
    static struct qp_attr_message fields;
    static Verbsd__CmQpAttr message;

    attr = operation->attr;
    qp_attr_to_message(&attr, &fields);
    verbsd__cm_qp_attr__init(&message);
    message.attr_mask = operation->mask;
    message.attr = &fields.attr;
    call_set_reply(call, CM_QP_ATTR, cm_qp_attr, &message);
}

int serve_cm_init_qp_attr(struct call *call, const Verbsd__CmInitQpAttr *request)
{
    struct cm_operation operation = {.action = init_qp_attr, .conclude = reply_qp_attr};
    int result = find_in_state(call, request->id, ANY_STATE, "", &operation.id);

    if (result < 0)
        return result;
    if (!operation.id->route.device[0])
        return refuse(&call->error, EINVAL, "id %#" PRIx64 " has no device yet", request->id);
    if (request->qp_state < IBV_QPS_INIT || request->qp_state > IBV_QPS_RTS)
        return refuse(&call->error, EINVAL, "an id has attributes for INIT, RTR and RTS only");
    /* The kernel would answer with the attributes of INIT. */
    if (request->qp_state != IBV_QPS_INIT && operation.id->space == RDMA_PS_TCP &&
        operation.id->state < CM_ANSWERED)
        return refuse(&call->error, EINVAL, "a QP cannot leave INIT before its peer is known");
    operation.attr = (struct ibv_qp_attr){.qp_state = request->qp_state};
    return cm_operation_start(call, &operation);
}

static int send_handshake(struct cm_socket *socket, struct cm_operation *operation,
                          struct error *error)
{
    if (operation->option == CM_CONNECT)
        return socket->ops->connect(socket, &operation->param, error);
    if (operation->option == CM_ACCEPT)
        return socket->ops->accept(socket, &operation->param, error);
    return socket->ops->reject(socket, &operation->param, error);
}

static int serve_handshake(struct call *call, const Verbsd__CmHandshake *request, enum cm_step step)
{
    static const struct {
        const char *name;
        unsigned from;
        enum cm_state to;
    } steps[] = {
        [CM_CONNECT] = {"connect", IN(ROUTE_RESOLVED), CM_CONNECTING},
        [CM_ACCEPT] = {"accept", IN(REQUESTED), CM_ACCEPTED},
        [CM_REJECT] = {"reject", IN(REQUESTED) | IN(ANSWERED), CM_FAILED},
    };
    struct cm_operation operation = {
        .action = send_handshake, .next_state = steps[step].to, .option = step};
    size_t length = request->param ? request->param->private_data.len : 0, limit;
    const char *misfit = cm_param_from_message(request->param, &operation.param);
    int result =
        find_in_state(call, request->id, steps[step].from, steps[step].name, &operation.id);

    if (result < 0)
        return result;
    limit = cm_private_data_limit(operation.id->space, step);
    if (length > limit)
        return refuse(&call->error, EINVAL, "the private data has %zu bytes; to %s, %zu fit",
                      length, steps[step].name, limit);
    if (misfit || operation.param.conn.qp_num > MAX_QP_NUMBER)
        return refuse(&call->error, EINVAL, "the value of %s does not fit",
                      misfit ? misfit : "qp_num");
    return cm_operation_start(call, &operation);
}

int serve_cm_connect(struct call *call, const Verbsd__CmHandshake *request)
{
    return serve_handshake(call, request, CM_CONNECT);
}

int serve_cm_accept(struct call *call, const Verbsd__CmHandshake *request)
{
    return serve_handshake(call, request, CM_ACCEPT);
}

int serve_cm_reject(struct call *call, const Verbsd__CmHandshake *request)
{
    return serve_handshake(call, request, CM_REJECT);
}

static int establish(struct cm_socket *socket, struct cm_operation *operation, struct error *error)
{
    return socket->ops->establish(socket, error);
}

int serve_cm_establish(struct call *call, const Verbsd__Target *request)
{
    struct cm_operation operation = {.action = establish, .next_state = CM_CONNECTED};
    int result = find_in_state(call, request->handle, IN(ANSWERED) | IN(DISCONNECTED),
                               "be established", &operation.id);

    /* The peer may have left already. The client hears of that next. */
    if (result < 0 || operation.id->state == CM_DISCONNECTED)
        return result;
    return cm_operation_start(call, &operation);
}

static int notify(struct cm_socket *socket, struct cm_operation *operation, struct error *error)
{
    return socket->ops->notify(socket, error);
}

int serve_cm_notify(struct call *call, const Verbsd__CmNotify *request)
{
    struct cm_operation operation = {.action = notify};
    int result = find_in_state(call, request->id, IN(ACCEPTED) | IN(CONNECTED), "be notified",
                               &operation.id);

    if (result < 0)
        return result;
    if (request->event_type != IBV_EVENT_COMM_EST || operation.id->space != RDMA_PS_TCP)
        return refuse(&call->error, EINVAL, "only IBV_EVENT_COMM_EST, in the TCP space, is taken");
    if (operation.id->state == CM_CONNECTED)
        return refuse(&call->error, EISCONN, "the connection is established already");
    return cm_operation_start(call, &operation);
}

static int disconnect(struct cm_socket *socket, struct cm_operation *operation, struct error *error)
{
    return socket->ops->disconnect(socket, error);
}

int serve_cm_disconnect(struct call *call, const Verbsd__Target *request)
{
    unsigned linked = IN(ANSWERED) | IN(ACCEPTED) | IN(CONNECTED);
    unsigned loose =
        IN(CONNECTING) | IN(REQUESTED) | IN(DISCONNECTING) | IN(DISCONNECTED) | IN(FAILED);
    struct cm_operation operation = {.action = disconnect};
    int result = find_in_state(call, request->handle, linked | loose, "disconnect", &operation.id);

    if (result < 0 || operation.id->space == RDMA_PS_UDP)
        return result;
    /* The host's peer waits for an answer to its own disconnect. */
    if (operation.id->state == CM_DISCONNECTED && operation.id->socket == operation.id->host)
        return cm_operation_start(call, &operation);
    if (loose & (1U << operation.id->state))
        return 0;
    /* Before it is established the kernel does nothing, and says that all is well. */
    if (operation.id->state == CM_CONNECTED)
        operation.next_state = CM_DISCONNECTING;
    return cm_operation_start(call, &operation);
}
