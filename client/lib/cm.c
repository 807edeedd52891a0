/* The calls on a connection id. */
#include "client/lib/cm_events.h"
#include "client/lib/object.h"
#include "client/lib/rpc.h"
#include "proto/convert.h"
#include "proto/names.h"

static int send_request(struct verbsd *connection, Verbsd__Request request)
{
    return rpc_call(connection, &request, -1, NULL);
}

int verbsd_cm_create_id(struct verbsd *connection, verbsd_cm_channel channel,
                        enum rdma_port_space port_space, verbsd_cm_id *id)
{
    Verbsd__CmCreateId message = VERBSD__CM_CREATE_ID__INIT;
    Verbsd__Request request = REQUEST(CM_CREATE_ID, cm_create_id, &message);

    message.channel = channel.id;
    message.port_space = port_space;
    return object_create_under(connection, KIND_CM_ID, channel.id, &request, id, NULL);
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
    Verbsd__CmMigrate message = VERBSD__CM_MIGRATE__INIT;
    Verbsd__Request request = REQUEST(CM_MIGRATE, cm_migrate, &message);
    struct call call = {.finish = finish_migrate, .target = id.id, .value = {channel.id}};
    uint64_t former = cm_channel_of(connection, id.id);
    int error;

    message.id = id.id;
    message.channel = channel.id;
    error = call_run(connection, &call, &request, NULL);
    if (!error)
        cm_channel_refresh(connection, former);
    return error;
}

int verbsd_cm_set_option(struct verbsd *connection, verbsd_cm_id id, int option, uint32_t value)
{
    Verbsd__CmSetOption message = VERBSD__CM_SET_OPTION__INIT;

    message.id = id.id;
    message.option = option;
    message.value = value;
    return send_request(connection,
                        (Verbsd__Request)REQUEST(CM_SET_OPTION, cm_set_option, &message));
}

int verbsd_cm_query(struct verbsd *connection, verbsd_cm_id id, struct verbsd_cm_route *route)
{
    Verbsd__Request request = REQUEST(CM_QUERY, cm_query, TARGET(id.id));
    Verbsd__Reply *reply;
    int error = call_for_reply(connection, &request, VERBSD__REPLY__BODY_CM_ROUTE, &reply);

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
    return error ?: send_request(connection, (Verbsd__Request)REQUEST(CM_BIND, cm_bind, &message));
}

int verbsd_cm_listen(struct verbsd *connection, verbsd_cm_id id, int backlog)
{
    Verbsd__CmListen message = VERBSD__CM_LISTEN__INIT;

    message.id = id.id;
    message.backlog = MAX(backlog, 0);
    return send_request(connection, (Verbsd__Request)REQUEST(CM_LISTEN, cm_listen, &message));
}

static Verbsd__CmResolve resolution(verbsd_cm_id id, int timeout_ms)
{
    Verbsd__CmResolve message = VERBSD__CM_RESOLVE__INIT;

    message.id = id.id;
    message.timeout_ms = timeout_ms;
    return message;
}

int verbsd_cm_resolve_addr(struct verbsd *connection, verbsd_cm_id id,
                           const struct sockaddr *source, const struct sockaddr *destination,
                           int timeout_ms)
{
    Verbsd__CmResolve message = resolution(id, timeout_ms);
    Verbsd__Request request = REQUEST(CM_RESOLVE_ADDR, cm_resolve_addr, &message);
    struct address_field rooms[2];
    int error = put_address(destination, &rooms[0], &message.destination);

    if (!error && source && source->sa_family != AF_UNSPEC)
        error = put_address(source, &rooms[1], &message.source);
    return error ?: send_request(connection, request);
}

int verbsd_cm_resolve_route(struct verbsd *connection, verbsd_cm_id id, int timeout_ms)
{
    Verbsd__CmResolve message = resolution(id, timeout_ms);

    return send_request(connection,
                        (Verbsd__Request)REQUEST(CM_RESOLVE_ROUTE, cm_resolve_route, &message));
}

int verbsd_cm_init_qp_attr(struct verbsd *connection, verbsd_cm_id id, enum ibv_qp_state state,
                           struct ibv_qp_attr *attr, unsigned *mask)
{
    Verbsd__CmInitQpAttr message = VERBSD__CM_INIT_QP_ATTR__INIT;
    Verbsd__Request request = REQUEST(CM_INIT_QP_ATTR, cm_init_qp_attr, &message);
    Verbsd__Reply *reply;
    int error;

    message.id = id.id;
    message.qp_state = state;
    error = call_for_reply(connection, &request, VERBSD__REPLY__BODY_CM_QP_ATTR, &reply);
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
static int shake_hands(struct verbsd *connection, Verbsd__Request__BodyCase step, verbsd_cm_id id,
                       const struct rdma_conn_param *param, size_t length)
{
    Verbsd__CmHandshake message = VERBSD__CM_HANDSHAKE__INIT;
    Verbsd__Request request = REQUEST(CM_CONNECT, cm_connect, &message);
    Verbsd__CmParam fields;

    cm_conn_to_message(param, &fields);
    if (param->private_data)
        fields.private_data = (ProtobufCBinaryData){length, (uint8_t *)param->private_data};
    message.id = id.id;
    message.param = &fields;
    request.body_case = step;
    return send_request(connection, request);
}

static int shake_hands_with(struct verbsd *connection, Verbsd__Request__BodyCase step,
                            verbsd_cm_id id, const struct rdma_conn_param *param)
{
    if (!param)
        return fail(EINVAL, "connection parameters are needed, for the QP's number");
    return shake_hands(connection, step, id, param, param->private_data_len);
}

int verbsd_cm_connect(struct verbsd *connection, verbsd_cm_id id,
                      const struct rdma_conn_param *param)
{
    return shake_hands_with(connection, VERBSD__REQUEST__BODY_CM_CONNECT, id, param);
}

int verbsd_cm_accept(struct verbsd *connection, verbsd_cm_id id,
                     const struct rdma_conn_param *param)
{
    return shake_hands_with(connection, VERBSD__REQUEST__BODY_CM_ACCEPT, id, param);
}

int verbsd_cm_reject(struct verbsd *connection, verbsd_cm_id id, const void *private_data,
                     size_t length)
{
    return shake_hands(connection, VERBSD__REQUEST__BODY_CM_REJECT, id,
                       &(struct rdma_conn_param){.private_data = private_data}, length);
}

int verbsd_cm_establish(struct verbsd *connection, verbsd_cm_id id)
{
    return send_request(connection,
                        (Verbsd__Request)REQUEST(CM_ESTABLISH, cm_establish, TARGET(id.id)));
}

int verbsd_cm_notify(struct verbsd *connection, verbsd_cm_id id, enum ibv_event_type event)
{
    Verbsd__CmNotify message = VERBSD__CM_NOTIFY__INIT;

    message.id = id.id;
    message.event_type = event;
    return send_request(connection, (Verbsd__Request)REQUEST(CM_NOTIFY, cm_notify, &message));
}

int verbsd_cm_disconnect(struct verbsd *connection, verbsd_cm_id id)
{
    return send_request(connection,
                        (Verbsd__Request)REQUEST(CM_DISCONNECT, cm_disconnect, TARGET(id.id)));
}
