#include "client/lib/cm_events.h"

#include "client/lib/events.h"
#include "client/lib/sized.h"
#include "client/lib/transport.h"

#include <stdio.h>

int verbsd_cm_create_channel(struct verbsd *connection, verbsd_cm_channel *channel)
{
    Verbsd__Request request = REQUEST(CM_CREATE_CHANNEL, cm_create_channel, EMPTY());
    struct call call = {.object = object_new(KIND_CM_CHANNEL, 0), .output = channel};

    return event_source_create(connection, &call, &request, NULL);
}

const char *verbsd_cm_event_name(enum rdma_cm_event_type type)
{
    return cm_event_name(type);
}

void cm_route_export(const Verbsd__CmRoute *message, struct verbsd_cm_route *route)
{
    struct cm_route known;

    cm_route_from_message(message, &known);
    memset(route, 0, sizeof(*route));
    memcpy(&route->source, &known.source, sizeof(known.source));
    memcpy(&route->destination, &known.destination, sizeof(known.destination));
    memcpy(route->device, known.device, sizeof(route->device));
    route->path = known.path;
    route->port_num = known.port_num;
    route->has_path = known.has_path;
}

static void export_event(const Verbsd__CmEvent *message, struct verbsd_cm_event *event)
{
    struct cm_param param;

    cm_param_from_message(message->param, &param);
    *event = (struct verbsd_cm_event){
        .size = event->size,
        .type = message->event,
        .status = message->status,
        .id = {message->id},
        .listen_id = {message->listen_id},
        .conn = param.conn,
        .ud = {NULL, param.conn.private_data_len, param.ah_attr, param.conn.qp_num, param.qkey},
    };
    memcpy(event->private_data, param.private_data, param.conn.private_data_len);
    if (param.conn.private_data_len)
        event->conn.private_data = event->ud.private_data = event->private_data;
    snprintf(event->reason, sizeof(event->reason), "%s", message->reason);
    cm_route_export(message->route, &event->route);
}

/* The call's result becomes 1 if there was an event. `call->object` is for a new id. */
static void finish_fetch(struct verbsd *connection, struct call *call)
{
    struct verbsd_cm_event *event = call->output;
    struct object *known, *fresh = call->object;

    if (call->result || call->reply->body_case != VERBSD__REPLY__BODY_CM_EVENT)
        return;
    export_event(call->reply->cm_event, event);
    call->result = 1;
    known = table_find(&connection->table, event->listen_id.id ?: event->id.id);
    event->user_data = known ? known->user_data : NULL;
    if (!event->listen_id.id)
        return;
    fresh->user_data = event->user_data;
    object_enter(connection, call, event->id.id);
}

/* Answers an announcement that was read. Without an `event` it takes none. */
static int fetch(struct verbsd *connection, uint64_t channel, struct object *spare,
                 struct verbsd_cm_event *event)
{
    Verbsd__CmGetEvent message = VERBSD__CM_GET_EVENT__INIT;
    Verbsd__Request request = REQUEST(CM_GET_EVENT, cm_get_event, &message);
    struct call call = {.finish = event ? finish_fetch : NULL, .object = spare, .output = event};
    int result;

    message.channel = channel;
    message.leave = !event;
    result = call_run(connection, &call, &request, NULL);
    /* The channel would stay silent for ever. */
    if (result == -ENOMEM && !call.done) {
        connection_lock(connection);
        transport_end(connection, ENOTCONN, "was left, since memory ran out");
        connection_unlock(connection);
    }
    return result;
}

static bool is_announcement(struct verbsd *connection, const Verbsd__Event *event, void *unused)
{
    return event->body_case == VERBSD__EVENT__BODY_CM_CHANNEL;
}

int verbsd_cm_get_event(struct verbsd *connection, verbsd_cm_channel channel, int timeout_ms,
                        struct verbsd_cm_event *event)
{
    uint64_t deadline = deadline_after(timeout_ms);
    int result = event->size ? sized_check_room(event->size, sizeof(*event), "the event") : 0;

    while (result == 0) {
        struct object *spare;

        result = event_next(connection, channel.id, KIND_CM_CHANNEL, deadline_left_ms(deadline),
                            is_announcement, NULL);
        if (result)
            return result;
        spare = object_new(KIND_CM_ID, 1);
        object_use(spare, channel.id);
        result = fetch(connection, channel.id, spare, spare ? event : NULL);
        if (!spare)
            return fail_no_memory();
    }
    return MIN(result, 0);
}

uint64_t cm_channel_of(struct verbsd *connection, uint64_t id)
{
    struct object *object;
    uint64_t channel;

    if (handle_kind(id) != KIND_CM_ID || connection_check_process(connection))
        return 0;
    connection_lock(connection);
    object = table_find(&connection->table, id);
    channel = object ? object->uses[0].id : 0;
    connection_unlock(connection);
    return channel;
}

void cm_channel_refresh(struct verbsd *connection, uint64_t channel)
{
    struct object *object;
    bool was_announced;
    char byte;

    if (!channel)
        return;
    connection_lock(connection);
    object = table_find(&connection->table, channel);
    was_announced = object && recv(object->events->fd, &byte, 1, MSG_DONTWAIT) > 0;
    connection_unlock(connection);
    if (was_announced)
        fetch(connection, channel, NULL, NULL);
}
