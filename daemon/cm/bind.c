/*
 * Binding decides who serves an id. A client that has only soft0, or only the host's devices, gets
 * that for every address. One that has both gets soft0 for loopback, the host's devices for any
 * other address, and both, on one port, for the wildcard.
 */
#include "daemon/cm/bind.h"
#include "daemon/cm/policy.h"
#include "daemon/core/devices.h"

#include <stdlib.h>
#include <string.h>

/* The host picks a free port without knowing which of soft0's are taken. */
#define MAX_PORT_COLLISIONS 16

struct cm_binding {
    call_finish *then;
    struct device_list devices;
    /* The first of each sort that the client has, and that has a connection manager; or NULL. */
    const struct device *on_soft, *on_host;
    struct cm_allowance allowance;
    struct cm_socket *host; /* until the id has it */
    unsigned collisions;
    int failure;
};

static int start_on_host(struct call *call);

static struct cm_binding *binding_of(const struct call *call)
{
    return ((struct cm_operation *)call->subject)->binding;
}

static int end(struct call *call, int result)
{
    struct cm_binding *binding = binding_of(call);
    call_finish *then = binding->then;

    device_list_free(&binding->devices, NULL);
    free(binding);
    return then(call, result);
}

/* Tries each of `ports` until one is free. */
static int open_bound(const struct device *device, struct cm_id *id, union cm_address address,
                      const uint16_t *ports, size_t port_count, struct cm_socket **opened,
                      struct error *error)
{
    const struct cm_ops *ops = device->cm;
    struct cm_socket model = {ops, &cm_id_callbacks, device->is_software ? device : NULL, id,
                              id->space};
    struct cm_socket *socket;
    /* A tenant's name is its account's, so the pointer tells tenants apart. */
    int result = ops->open(&model, id->object.client->identity.tenant, &socket, error);

    if (result < 0)
        return result;
    for (int option = 0; result == 0 && option < CM_OPTIONS; option++)
        if (id->has_option[option])
            result = ops->set_option(socket, option, id->options[option], error);
    for (size_t i = 0; result == 0 && i < port_count; i++) {
        cm_address_set_port(&address, ports[i]);
        result = ops->bind(socket, &address, error);
        if (result == 0) {
            *opened = socket;
            return 0;
        }
        if ((result == -EADDRINUSE || result == -EADDRNOTAVAIL) && i + 1 < port_count)
            result = 0;
    }
    ops->close(socket);
    return result;
}

static int bind_host(struct call *call)
{
    struct cm_operation *operation = call->subject;
    struct cm_binding *binding = operation->binding;
    const struct cm_allowance *allowance = &binding->allowance;

    return open_bound(binding->on_host, operation->id, allowance->address, allowance->ports,
                      allowance->port_count, &binding->host, &call->error);
}

static int close_host(struct call *call)
{
    struct cm_binding *binding = binding_of(call);

    binding->host->ops->close(binding->host);
    binding->host = NULL;
    return binding->failure;
}

static int on_host_closed(struct call *call, int result)
{
    struct cm_operation *operation = call->subject;

    object_refund(&operation->id->object, RESOURCE_DESCRIPTORS, 1);
    if (result == -EADDRINUSE && !cm_address_port(&operation->source) &&
        operation->binding->collisions++ < MAX_PORT_COLLISIONS)
        return start_on_host(call);
    return end(call, result);
}

static int undo(struct call *call, int failure)
{
    struct cm_operation *operation = call->subject;
    struct cm_id *id = operation->id;

    if (id->soft)
        id->soft->ops->close(id->soft);
    id->soft = id->host = id->socket = NULL;
    id->route = (struct cm_route){0};
    if (!operation->binding->host)
        return end(call, failure);
    operation->binding->failure = failure;
    return call_run(call, true, close_host, on_host_closed);
}

static int check_route(struct call *call, const struct cm_socket *socket, struct cm_route *route)
{
    const char *refusal;

    socket->ops->get_route(socket, route);
    refusal = route->device[0] ? cm_policy_check_route(call->client, route) : NULL;
    return refusal ? refuse(&call->error, EACCES, "%s", refusal) : 0;
}

/* Once the host has done its part, if it has one. */
static int finish_binding(struct call *call)
{
    struct cm_operation *operation = call->subject;
    struct cm_id *id = operation->id;
    uint16_t port = cm_address_port(&operation->source);
    int result = 0;

    id->socket = id->host = operation->binding->host;
    if (id->host) {
        result = check_route(call, id->host, &id->route);
        port = cm_address_port(&id->route.source);
    }
    if (result == 0 && operation->binding->on_soft)
        result = open_bound(operation->binding->on_soft, id, operation->source, &port, 1, &id->soft,
                            &call->error);
    if (id->soft) {
        id->socket = id->soft;
        result = check_route(call, id->soft, &id->route);
    }
    if (result == 0 && id->host)
        result = cm_id_watch(id, &call->error);
    if (result < 0)
        return undo(call, result);
    id->state = CM_BOUND;
    return end(call, 0);
}

static int on_host_bound(struct call *call, int result)
{
    struct cm_operation *operation = call->subject;

    if (result < 0)
        object_refund(&operation->id->object, RESOURCE_DESCRIPTORS, 1);
    /* A host may have verbs and no rdma_cm. */
    if (result < 0 && !(operation->binding->on_soft && (result == -ENODEV || result == -ENOENT)))
        return end(call, result);
    return finish_binding(call);
}

static int start_on_host(struct call *call)
{
    struct cm_operation *operation = call->subject;
    int result = cm_policy_allow_bind(call->client, &operation->source,
                                      &operation->binding->allowance, &call->error);

    if (result == 0)
        result = object_charge(&operation->id->object, RESOURCE_DESCRIPTORS, 1, &call->error);
    if (result < 0)
        return end(call, result);
    hotplug_follow_rdmacm();
    return call_run(call, true, bind_host, on_host_bound);
}

/* Sets `on_soft` and `on_host` to what the client has. */
static int find_managers(struct call *call, struct cm_binding *binding)
{
    const struct device *device;
    int position = 0;

    while ((device = device_list_next(&binding->devices, call->client, &position))) {
        const struct device **first = device->is_software ? &binding->on_soft : &binding->on_host;

        if (device->cm && !*first)
            *first = device;
    }
    if (!binding->on_soft && !binding->on_host)
        return refuse(&call->error, ENODEV,
                      "this client has no InfiniBand, RoCE or built-in device to connect with");
    if (binding->on_host && cm_policy_check_network(call->client, &call->error) < 0)
        binding->on_host = NULL;
    return binding->on_soft || binding->on_host ? 0 : -EACCES;
}

static int choose(struct call *call, int result)
{
    struct cm_operation *operation = call->subject;
    struct cm_binding *binding = operation->binding;
    const union cm_address *decisive = &operation->source;

    if (result < 0 || (result = find_managers(call, binding)) < 0)
        return end(call, result);
    if (cm_address_is_wildcard(decisive))
        decisive = operation->destination.any.sa_family ? &operation->destination : NULL;
    if (binding->on_soft && binding->on_host && decisive)
        *(cm_prefers_soft(decisive) ? &binding->on_host : &binding->on_soft) = NULL;
    return binding->on_host ? start_on_host(call) : finish_binding(call);
}

static int scan(struct call *call)
{
    return device_list_scan(&binding_of(call)->devices, &call->error);
}

int cm_bind(struct call *call, call_finish *then)
{
    struct cm_operation *operation = call->subject;
    int result =
        cm_policy_check_privilege(call->client, cm_address_port(&operation->source), &call->error);

    if (result < 0)
        return then(call, result);
    operation->binding = calloc(1, sizeof(*operation->binding));
    if (!operation->binding)
        return then(call, refuse_no_memory(&call->error));
    operation->binding->then = then;
    return devices_need_scan() ? call_run(call, true, scan, choose) : choose(call, 0);
}
