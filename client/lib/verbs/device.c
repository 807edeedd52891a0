/* Listing, opening and querying devices. */
#include "client/lib/objects/events.h"
#include "client/lib/verbs/verbs.h"
#include "proto/convert.h"

#include <endian.h>
#include <stdio.h>

/* Tables have up to 1,024 entries, and fill from the front. */
#define LONGEST_GAP 32
/* Faulting in this much takes far longer than asking the daemon. */
#define COSTLY_RING_SIZE (4U << 20)

/* Calls `visit` for each device until it returns true. */
static int visit_devices(struct verbsd *connection,
                         bool (*visit)(const Verbsd__Device *device, void *context), void *context)
{
    Verbsd__Page page = VERBSD__PAGE__INIT;
    Verbsd__Request *request = REQUEST(LIST_DEVICES, list_devices, &page);
    bool found = false;

    do {
        Verbsd__Reply *reply;
        int error = call_for_reply(connection, request, VERBSD__REPLY__BODY_DEVICES, &reply);

        if (error)
            return error;
        for (size_t index = 0; index < reply->devices->n_devices && !found; index++)
            found = visit(reply->devices->devices[index], context);
        page.cursor = reply->devices->next;
        rpc_free_reply(reply);
    } while (page.cursor && !found);
    return 0;
}

static struct verbsd_device device_from_message(const Verbsd__Device *message)
{
    struct verbsd_device device = {.guid = htobe64(message->guid),
                                   .node_type = message->node_type,
                                   .transport_type = message->transport_type,
                                   .kernel_index = message->kernel_index,
                                   .supported = !*message->unsupported};

    snprintf(device.name, sizeof(device.name), "%s", message->name);
    snprintf(device.driver, sizeof(device.driver), "%s", message->driver);
    return device;
}

struct listing {
    char *elements;
    size_t capacity, element_size, count;
};

static bool add_to_listing(const Verbsd__Device *message, void *context)
{
    struct listing *listing = context;
    struct verbsd_device device = device_from_message(message);

    if (listing->count < listing->capacity)
        sized_copy(listing->elements + listing->count * listing->element_size,
                   listing->element_size, &device, sizeof(device));
    listing->count++;
    return false;
}

int verbsd_list_devices(struct verbsd *connection, struct verbsd_device *devices, size_t capacity,
                        size_t element_size)
{
    struct listing listing = {(char *)devices, capacity, element_size, 0};
    int error =
        capacity ? sized_check_room(element_size, sizeof(*devices), "struct verbsd_device") : 0;

    if (!error)
        error = visit_devices(connection, add_to_listing, &listing);
    return error ?: (int)listing.count;
}

static bool pick_supported(const Verbsd__Device *message, void *context)
{
    struct verbsd_device *device = context;

    *device = device_from_message(message);
    return device->supported;
}

static int open_device(struct verbsd *connection, const char *name, verbsd_context *context,
                       const struct submission *submission)
{
    Verbsd__OpenDevice message = VERBSD__OPEN_DEVICE__INIT;
    Verbsd__Request *request = REQUEST(OPEN_DEVICE, open_device, &message);
    struct call call = {.output = context};
    struct verbsd_device first = {0};

    if (!name) {
        int error = visit_devices(connection, pick_supported, &first);

        if (error)
            return error;
        if (!first.supported)
            return fail(ENODEV, "verbsd at %s offers no usable device", connection->path);
    }
    message.name = name ? (char *)name : first.name;
    call.object = object_new(KIND_CONTEXT, 0);
    return event_source_create(connection, &call, request, submission);
}

int verbsd_open_device(struct verbsd *connection, const char *name, verbsd_context *context)
{
    return open_device(connection, name, context, NULL);
}

int verbsd_submit_open_device(struct verbsd *connection, const char *name, verbsd_context *context,
                              void *tag)
{
    return open_device(connection, name, context, &(struct submission){tag});
}

int verbsd_query_device_ex(struct verbsd *connection, verbsd_context context,
                           struct ibv_device_attr_ex *attr, size_t attr_size)
{
    Verbsd__Request *request = REQUEST(QUERY_DEVICE, query_device, TARGET(context.id));
    struct ibv_device_attr_ex whole;
    Verbsd__Reply *reply;
    int error = call_for_reply(connection, request, VERBSD__REPLY__BODY_DEVICE_ATTR, &reply);

    if (error)
        return error;
    device_attr_from_message(reply->device_attr, &whole);
    sized_copy(attr, attr_size, &whole, sizeof(whole));
    rpc_free_reply(reply);
    return 0;
}

int verbsd_query_device(struct verbsd *connection, verbsd_context context,
                        struct ibv_device_attr *attr)
{
    struct ibv_device_attr_ex extended;
    int error = verbsd_query_device_ex(connection, context, &extended, sizeof(extended));

    if (!error)
        *attr = extended.orig_attr;
    return error;
}

static Verbsd__QueryPort port_query(verbsd_context context, uint8_t port, uint32_t index)
{
    Verbsd__QueryPort query = VERBSD__QUERY_PORT__INIT;

    query.context = context.id;
    query.port_num = port;
    query.index = index;
    return query;
}

int verbsd_query_port(struct verbsd *connection, verbsd_context context, uint8_t port,
                      struct ibv_port_attr *attr, size_t attr_size)
{
    Verbsd__QueryPort query = port_query(context, port, 0);
    Verbsd__Request *request = REQUEST(QUERY_PORT, query_port, &query);
    union whole_port_attr whole;
    Verbsd__Reply *reply;
    int error = call_for_reply(connection, request, VERBSD__REPLY__BODY_PORT_ATTR, &reply);

    if (error)
        return error;
    port_attr_from_message(reply->port_attr, &whole);
    sized_copy(attr, attr_size, &whole, sizeof(whole));
    rpc_free_reply(reply);
    return 0;
}

int verbsd_query_gid(struct verbsd *connection, verbsd_context context, uint8_t port,
                     uint32_t index, struct ibv_gid_entry *entry, size_t entry_size)
{
    Verbsd__QueryPort query = port_query(context, port, index);
    Verbsd__Request *request = REQUEST(QUERY_GID, query_gid, &query);
    struct ibv_gid_entry whole;
    Verbsd__Reply *reply;
    int error = call_for_reply(connection, request, VERBSD__REPLY__BODY_GID_ENTRY, &reply);

    if (error)
        return error;
    gid_entry_from_message(reply->gid_entry, &whole);
    sized_copy(entry, entry_size, &whole, sizeof(whole));
    rpc_free_reply(reply);
    return 0;
}

int verbsd_query_pkey(struct verbsd *connection, verbsd_context context, uint8_t port,
                      uint32_t index, __be16 *pkey)
{
    Verbsd__QueryPort query = port_query(context, port, index);
    Verbsd__Request *request = REQUEST(QUERY_PKEY, query_pkey, &query);
    Verbsd__Reply *reply;
    int error = call_for_reply(connection, request, VERBSD__REPLY__BODY_PKEY, &reply);

    if (error)
        return error;
    *pkey = htobe16(reply->pkey);
    rpc_free_reply(reply);
    return 0;
}

static bool take_async_event(struct verbsd *connection, const Verbsd__Event *event, void *result)
{
    struct verbsd_async_event *taken = result;
    const struct object *object;

    if (event->body_case != VERBSD__EVENT__BODY_ASYNC_EVENT)
        return false;
    object = table_find(&connection->table, event->async_event->handle);
    if (!object)
        return false;
    taken->type = event->async_event->event_type;
    taken->port = event->async_event->port_num;
    taken->id = object->id;
    taken->user_data = object->user_data;
    snprintf(taken->reason, sizeof(taken->reason), "%s", event->async_event->reason);
    return true;
}

int verbsd_get_async_event(struct verbsd *connection, verbsd_context context, int timeout_ms,
                           struct verbsd_async_event *event)
{
    int error = event->size
                    ? sized_check_room(event->size, sizeof(*event), "struct verbsd_async_event")
                    : 0;

    return error
               ?: event_next(connection, context.id, KIND_CONTEXT, timeout_ms, take_async_event,
                             event);
}

int gid_search(struct verbsd *connection, verbsd_context context, uint8_t port, int table_length,
               int (*score)(const struct ibv_gid_entry *entry, const void *wanted),
               const void *wanted, struct ibv_gid_entry *best)
{
    int best_score = 0, gap = 0;

    for (int index = 0; index < table_length && best_score < GID_SCORE_BEST; index++) {
        struct ibv_gid_entry entry;
        int error = verbsd_query_gid(connection, context, port, index, &entry, sizeof(entry));

        /* A tenant may be refused some entries. */
        if (error && error != -ENODATA && error != -EACCES && error != -EPERM)
            return error;
        gap = error ? gap + 1 : 0;
        if (best_score && gap == LONGEST_GAP)
            break;
        if (!error && score(&entry, wanted) > best_score) {
            best_score = score(&entry, wanted);
            *best = entry;
        }
    }
    return best_score ? 0 : -ENODATA;
}

int queue_check_depth(struct verbsd *connection, uint64_t relative, enum kind kind,
                      const char *name, uint32_t depth, uint32_t stride)
{
    struct ibv_device_attr device;
    verbsd_context context;
    int limit, error;

    if (ring_size(ring_entries_for(depth), stride) < COSTLY_RING_SIZE)
        return 0;
    error = object_context(connection, relative, KIND_NONE, &context)
                ?: verbsd_query_device(connection, context, &device);
    if (error)
        return error;
    limit = kind == KIND_CQ    ? device.max_cqe
            : kind == KIND_SRQ ? device.max_srq_wr
                               : device.max_qp_wr;
    if (depth > (uint32_t)limit)
        return fail(EINVAL, "%s is %u; the device's limit is %d", name, depth, limit);
    return 0;
}
