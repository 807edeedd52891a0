/*
 * Binding decides who serves an id: of the client's devices, the one with the best claim to its
 * address, or for the wildcard all of them, on one port.
 */
#include "daemon/cm/bind.h"
#include "daemon/cm/policy.h"
#include "daemon/core/devices.h"

#include <stdlib.h>
#include <string.h>

/* The first device picks a free port without knowing which of the others' are taken. */
#define MAX_PORT_COLLISIONS 16

/* How well a device suits an address, from the worst. */
enum fit {
    FIT_NONE,
    FIT_ROCE_FAMILY,
    FIT_SOFT_LOCAL,
    FIT_HOST,
    FIT_ROCE_ROUTE, /* the host would send there from the device's address */
    FIT_SOFT_LOOPBACK,
    FIT_ROCE_OWN,
};

struct cm_binding {
    call_finish *then;
    struct device_list devices;
    bool may_use_network;
    const struct device *only;    /* NULL for the wildcard */
    const struct device *on_host; /* any one, since librdmacm serves them all; or NULL */
    bool has_software;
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

static bool is_on_network(const struct device *device)
{
    return !device->is_software || device->cm->get_address;
}

/* `device` may be NULL for the host's. */
static enum fit fit_of(const struct device *device, const union cm_address *address)
{
    union cm_address own, source = {.v6.sin6_family = address->any.sa_family};

    if (!device || !device->is_software)
        return FIT_HOST;
    if (!is_on_network(device)) {
        if (cm_address_is_loopback(address) || cm_address_is_wildcard(address))
            return FIT_SOFT_LOOPBACK;
        return cm_address_is_local(address) ? FIT_SOFT_LOCAL : FIT_NONE;
    }
    own = device->cm->get_address(device);
    if (own.any.sa_family != address->any.sa_family)
        return FIT_NONE;
    if (cm_address_equals(&own, address))
        return FIT_ROCE_OWN;
    if (cm_find_source(address, &source) == 0 && cm_address_equals(&own, &source))
        return FIT_ROCE_ROUTE;
    return FIT_ROCE_FAMILY;
}

struct cm_socket *cm_choose_socket(const struct cm_id *id, const union cm_address *destination)
{
    struct cm_socket *best = id->host;

    for (struct cm_socket *soft = id->soft; soft; soft = soft->next)
        if (!best || fit_of(soft->device, destination) > fit_of(best->device, destination))
            best = soft;
    return best;
}

/* Goes through the devices that the id may be bound on. */
static const struct device *next_device(const struct call *call, int *position)
{
    struct cm_binding *binding = binding_of(call);
    const struct device *device;

    while ((device = device_list_next(&binding->devices, call->client, position)))
        if (device->cm && (binding->may_use_network || !is_on_network(device)) &&
            (!binding->only || device == binding->only))
            break;
    return device;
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
    if (result != -EADDRINUSE || cm_address_port(&operation->source) ||
        operation->binding->collisions++ >= MAX_PORT_COLLISIONS)
        return end(call, result);
    /* This picks others of a tenant's ports. */
    result = cm_policy_allow_bind(call->client, &operation->source, &operation->binding->allowance,
                                  &call->error);
    return result < 0 ? end(call, result) : start_on_host(call);
}

static int undo(struct call *call, int failure)
{
    struct cm_operation *operation = call->subject;
    struct cm_id *id = operation->id;

    cm_id_close_soft(id);
    id->host = id->socket = NULL;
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

/* Binds on `*port`. If that is 0, it is set to the one that was free. */
static int add_soft_socket(struct call *call, const struct device *device, uint16_t *port)
{
    struct cm_operation *operation = call->subject;
    const struct cm_allowance *allowance = &operation->binding->allowance;
    struct cm_id *id = operation->id;
    union cm_address address = operation->source;
    const uint16_t *ports = port;
    struct cm_socket *socket = NULL;
    size_t count = 1;
    int result;

    if (is_on_network(device))
        address = allowance->address;
    if (is_on_network(device) && !*port) {
        size_t skipped = operation->binding->collisions % allowance->port_count;

        ports = allowance->ports + skipped;
        count = allowance->port_count - skipped;
    }
    result = open_bound(device, id, address, ports, count, &socket, &call->error);
    if (!socket)
        return result;
    socket->next = id->soft;
    id->socket = id->soft = socket;
    result = check_route(call, socket, &id->route);
    *port = cm_address_port(&id->route.source);
    return result;
}

/* Those on the network go first, since a tenant may have only some ports there. */
static int bind_software(struct call *call, uint16_t port)
{
    struct cm_operation *operation = call->subject;
    const struct device *device;
    int result = 0;

    for (int on_network = 1; on_network >= 0; on_network--) {
        for (int position = 0; (device = next_device(call, &position));) {
            if (!device->is_software || is_on_network(device) != on_network)
                continue;
            result = add_soft_socket(call, device, &port);
            /* A tenant's wildcard stands for one address, which only some device has. */
            if (result < 0 && !(on_network && result == -EADDRNOTAVAIL))
                return result;
        }
    }
    return operation->id->soft || operation->id->host ? 0 : result;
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
    if (result == 0)
        result = bind_software(call, port);
    while (result == -EADDRINUSE && !port && id->soft &&
           operation->binding->collisions++ < MAX_PORT_COLLISIONS) {
        cm_id_close_soft(id);
        result = bind_software(call, 0);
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
    if (result < 0 &&
        !(operation->binding->has_software && (result == -ENODEV || result == -ENOENT)))
        return end(call, result);
    return finish_binding(call);
}

static int start_on_host(struct call *call)
{
    struct cm_operation *operation = call->subject;
    int result = object_charge(&operation->id->object, RESOURCE_DESCRIPTORS, 1, &call->error);

    if (result < 0)
        return end(call, result);
    hotplug_follow_rdmacm();
    return call_run(call, true, bind_host, on_host_bound);
}

/* NULL if the client has none. */
static const struct device *best_device(const struct call *call, const union cm_address *address)
{
    const struct device *best = NULL, *device;

    for (int position = 0; (device = next_device(call, &position));)
        if (!best || fit_of(device, address) > fit_of(best, address))
            best = device;
    return best;
}

/* Then soft0 would give the wrong reason to a client that may not use the network. */
static bool is_only_for_roce(const struct call *call, const union cm_address *address)
{
    const struct device *best = best_device(call, address);

    return best && best->is_software && is_on_network(best) && !cm_address_is_local(address);
}

static int choose(struct call *call, int result)
{
    struct cm_operation *operation = call->subject;
    struct cm_binding *binding = operation->binding;
    const union cm_address *decisive = &operation->source;
    const struct device *device;
    bool uses_network = false;

    if (result < 0)
        return end(call, result);
    binding->may_use_network = true;
    if (!next_device(call, &(int){0}))
        return end(call, refuse(&call->error, ENODEV,
                                "this client has no InfiniBand, RoCE or built-in device to "
                                "connect with"));
    if (cm_address_is_wildcard(decisive))
        decisive = operation->destination.any.sa_family ? &operation->destination : NULL;
    if (cm_policy_check_network(call->client, &call->error) < 0) {
        if (decisive && is_only_for_roce(call, decisive))
            return end(call, -EACCES);
        binding->may_use_network = false;
        if (!next_device(call, &(int){0}))
            return end(call, -EACCES);
    }
    if (decisive)
        binding->only = best_device(call, decisive);
    for (int position = 0; (device = next_device(call, &position));) {
        uses_network |= is_on_network(device);
        binding->has_software |= device->is_software;
        if (!device->is_software)
            binding->on_host = device;
    }
    if (uses_network && (result = cm_policy_allow_bind(call->client, &operation->source,
                                                       &binding->allowance, &call->error)) < 0)
        return end(call, result);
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
