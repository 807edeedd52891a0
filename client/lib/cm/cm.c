/* Connection ids, their channels and their events. */
#include "proto/cm.h"
#include "client/lib/objects/events.h"
#include "proto/convert.h"
#include "proto/names.h"

#include <stdio.h>
#include <verbsd_cm.h>

int verbsd_cm_create_channel(struct verbsd *connection, verbsd_cm_channel *channel)
{
    Verbsd__Request *request = REQUEST(CM_CREATE_CHANNEL, cm_create_channel, EMPTY());
    struct call call = {.object = object_new(KIND_CM_CHANNEL, 0), .output = channel};

    return event_source_create(connection, &call, request, NULL);
}

const char *verbsd_cm_event_name(enum rdma_cm_event_type type)
{
    return cm_event_name(type);
}

static void cm_route_export(const Verbsd__CmRoute *message, struct verbsd_cm_route *route)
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
        struct call call = {0};
        struct object *spare;

        result = event_next(connection, channel.id, KIND_CM_CHANNEL, deadline_left_ms(deadline),
                            is_announcement, NULL);
        if (result)
            return result;
        spare = object_new(KIND_CM_ID, 1);
        object_use(spare, channel.id);
        if (spare)
            call = (struct call){.finish = finish_fetch, .object = spare, .output = event};
        result = cm_channel_fetch(connection, channel.id, &call);
        if (!spare)
            return fail_no_memory();
    }
    return MIN(result, 0);
}

int verbsd_cm_create_id(struct verbsd *connection, verbsd_cm_channel channel,
                        enum rdma_port_space port_space, verbsd_cm_id *id)
{
    Verbsd__Request *request =
        REQUEST_WITH(CM_CREATE_ID, cm_create_id, .channel = channel.id, .port_space = port_space);

    return object_create_under(connection, KIND_CM_ID, channel.id, request, id, NULL);
}

/* `value` has the new channel. */
static void finish_migrate(struct verbsd *connection, struct call *call)
{
    struct object *id = call->result ? NULL : table_find(&connection->table, call->target);

    if (!id)
        return;
    list_remove(&id->uses[0].link);
    id->uses[0].id = call->value[0];
    object_link(connection, &id->uses[0]);
}

int verbsd_cm_migrate_id(struct verbsd *connection, verbsd_cm_id id, verbsd_cm_channel channel)
{
    Verbsd__Request *request =
        REQUEST_WITH(CM_MIGRATE, cm_migrate, .id = id.id, .channel = channel.id);
    struct call call = {.finish = finish_migrate, .target = id.id, .value = {channel.id}};
    uint64_t former = cm_channel_of(connection, id.id);
    int error = call_run(connection, &call, request, NULL);

    if (!error)
        cm_channel_refresh(connection, former);
    return error;
}

int verbsd_cm_set_option(struct verbsd *connection, verbsd_cm_id id, int option, uint32_t value)
{
    return call_plain(connection, REQUEST_WITH(CM_SET_OPTION, cm_set_option, .id = id.id,
                                               .option = option, .value = value));
}

int verbsd_cm_query(struct verbsd *connection, verbsd_cm_id id, struct verbsd_cm_route *route)
{
    Verbsd__Request *request = REQUEST(CM_QUERY, cm_query, TARGET(id.id));
    Verbsd__Reply *reply;
    int error = call_for_reply(connection, request, VERBSD__REPLY__BODY_CM_ROUTE, &reply);

    if (error)
        return error;
    cm_route_export(reply->cm_route, route);
    rpc_free_reply(reply);
    return 0;
}

struct address_field {
    union cm_address address;
    Verbsd__CmAddress message;
};

/* A NULL `address` leaves `field` as it is. */
static int put_address(const struct sockaddr *address, struct address_field *room,
                       Verbsd__CmAddress **field)
{
    if (!address)
        return 0;
    if (!cm_address_from_socket(address, &room->address))
        return fail(EAFNOSUPPORT, "address family %u is not offered; AF_INET and AF_INET6 are",
                    address->sa_family);
    *field = cm_address_to_message(&room->address, &room->message);
    return 0;
}

int verbsd_cm_bind(struct verbsd *connection, verbsd_cm_id id, const struct sockaddr *address)
{
    Verbsd__CmBind message = VERBSD__CM_BIND__INIT;
    struct address_field room;
    int error = put_address(address, &room, &message.address);

    message.id = id.id;
    return error ?: call_plain(connection, REQUEST(CM_BIND, cm_bind, &message));
}

int verbsd_cm_listen(struct verbsd *connection, verbsd_cm_id id, int backlog)
{
    return call_plain(connection,
                      REQUEST_WITH(CM_LISTEN, cm_listen, .id = id.id, .backlog = MAX(backlog, 0)));
}

int verbsd_cm_resolve_addr(struct verbsd *connection, verbsd_cm_id id,
                           const struct sockaddr *source, const struct sockaddr *destination,
                           int timeout_ms)
{
    Verbsd__CmResolve message = VERBSD__CM_RESOLVE__INIT;
    Verbsd__Request *request = REQUEST(CM_RESOLVE_ADDR, cm_resolve_addr, &message);
    struct address_field rooms[2];
    int error = put_address(destination, &rooms[0], &message.destination);

    message.id = id.id;
    message.timeout_ms = timeout_ms;
    if (!error && source && source->sa_family != AF_UNSPEC)
        error = put_address(source, &rooms[1], &message.source);
    return error ?: call_plain(connection, request);
}

int verbsd_cm_resolve_route(struct verbsd *connection, verbsd_cm_id id, int timeout_ms)
{
    Verbsd__CmResolve message = VERBSD__CM_RESOLVE__INIT;

    message.id = id.id;
    message.timeout_ms = timeout_ms;
    return call_plain(connection, REQUEST(CM_RESOLVE_ROUTE, cm_resolve_route, &message));
}

int verbsd_cm_init_qp_attr(struct verbsd *connection, verbsd_cm_id id, enum ibv_qp_state state,
                           struct ibv_qp_attr *attr, unsigned *mask)
{
    Verbsd__Request *request =
        REQUEST_WITH(CM_INIT_QP_ATTR, cm_init_qp_attr, .id = id.id, .qp_state = state);
    Verbsd__Reply *reply;
    int error = call_for_reply(connection, request, VERBSD__REPLY__BODY_CM_QP_ATTR, &reply);

    if (error)
        return error;
    qp_attr_from_message(reply->cm_qp_attr->attr, attr);
    *mask = reply->cm_qp_attr->attr_mask;
    rpc_free_reply(reply);
    return 0;
}

int verbsd_cm_move_qp(struct verbsd *connection, verbsd_cm_id id, verbsd_qp qp,
                      enum ibv_qp_state state)
{
    int error = 0;

    if (state != IBV_QPS_INIT && state != IBV_QPS_RTS)
        return fail(EINVAL, "an id moves a QP to INIT or RTS, not %s", qp_state_name(state));
    for (enum ibv_qp_state next = IBV_QPS_INIT; !error && next <= state; next++) {
        struct ibv_qp_attr attr;
        unsigned mask;

        error = verbsd_cm_init_qp_attr(connection, id, next, &attr, &mask)
                    ?: verbsd_modify_qp(connection, qp, &attr, mask);
    }
    return error;
}

/* All three have the same body, so one member of the union serves. */
static int send_handshake(struct verbsd *connection, Verbsd__Request__BodyCase step,
                          verbsd_cm_id id, const struct rdma_conn_param *param, size_t length)
{
    Verbsd__CmHandshake message = VERBSD__CM_HANDSHAKE__INIT;
    Verbsd__Request *request = REQUEST(CM_CONNECT, cm_connect, &message);
    Verbsd__CmParam fields;

    cm_conn_to_message(param, &fields);
    if (param->private_data)
        fields.private_data = (ProtobufCBinaryData){length, (uint8_t *)param->private_data};
    message.id = id.id;
    message.param = &fields;
    request->body_case = step;
    return call_plain(connection, request);
}

static int send_conn_param(struct verbsd *connection, Verbsd__Request__BodyCase step,
                           verbsd_cm_id id, const struct rdma_conn_param *param)
{
    if (!param)
        return fail(EINVAL, "connection parameters are needed, for the QP's number");
    return send_handshake(connection, step, id, param, param->private_data_len);
}

int verbsd_cm_connect(struct verbsd *connection, verbsd_cm_id id,
                      const struct rdma_conn_param *param)
{
    return send_conn_param(connection, VERBSD__REQUEST__BODY_CM_CONNECT, id, param);
}

int verbsd_cm_accept(struct verbsd *connection, verbsd_cm_id id,
                     const struct rdma_conn_param *param)
{
    return send_conn_param(connection, VERBSD__REQUEST__BODY_CM_ACCEPT, id, param);
}

int verbsd_cm_reject(struct verbsd *connection, verbsd_cm_id id, const void *private_data,
                     size_t length)
{
    return send_handshake(connection, VERBSD__REQUEST__BODY_CM_REJECT, id,
                          &(struct rdma_conn_param){.private_data = private_data}, length);
}

int verbsd_cm_establish(struct verbsd *connection, verbsd_cm_id id)
{
    return call_plain(connection, REQUEST(CM_ESTABLISH, cm_establish, TARGET(id.id)));
}

int verbsd_cm_notify(struct verbsd *connection, verbsd_cm_id id, enum ibv_event_type event)
{
    return call_plain(connection,
                      REQUEST_WITH(CM_NOTIFY, cm_notify, .id = id.id, .event_type = event));
}

int verbsd_cm_disconnect(struct verbsd *connection, verbsd_cm_id id)
{
    return call_plain(connection, REQUEST(CM_DISCONNECT, cm_disconnect, TARGET(id.id)));
}
