#include "proto/cm.h"

#include "proto/convert.h"
#include "proto/fields.h"
#include "util/macros.h"

#include <stdio.h>
#include <string.h>

/* clang-format off */
#define CONN_FIELDS(F) \
    F(responder_resources) F(initiator_depth) F(flow_control) F(retry_count) F(rnr_retry_count) \
    F(srq) F(qp_num)
#define PATH_FIELDS(F) F(hop_limit) F(traffic_class) F(sl) F(mtu) F(rate) F(packet_life_time)
/* clang-format on */

#define SELECTOR_EXACTLY 2

size_t cm_private_data_limit(enum rdma_port_space space, enum cm_step step)
{
    static const uint8_t connected[] = {[CM_CONNECT] = 56, [CM_ACCEPT] = 196, [CM_REJECT] = 148};
    static const uint8_t datagram[] = {[CM_CONNECT] = 180, [CM_ACCEPT] = 136, [CM_REJECT] = 136};

    return space == RDMA_PS_UDP ? datagram[step] : connected[step];
}

const char *cm_event_name(int type)
{
#define NAME(name) [RDMA_CM_EVENT_##name] = #name
    static const char *const names[] = {
        NAME(ADDR_RESOLVED),   NAME(ADDR_ERROR),       NAME(ROUTE_RESOLVED), NAME(ROUTE_ERROR),
        NAME(CONNECT_REQUEST), NAME(CONNECT_RESPONSE), NAME(CONNECT_ERROR),  NAME(UNREACHABLE),
        NAME(REJECTED),        NAME(ESTABLISHED),      NAME(DISCONNECTED),   NAME(DEVICE_REMOVAL),
        NAME(MULTICAST_JOIN),  NAME(MULTICAST_ERROR),  NAME(ADDR_CHANGE),    NAME(TIMEWAIT_EXIT),
    };

    return (size_t)type < ARRAY_SIZE(names) ? names[type] : "unknown";
}

bool cm_address_from_socket(const struct sockaddr *from, union cm_address *address)
{
    memset(address, 0, sizeof(*address));
    if (from->sa_family == AF_INET)
        memcpy(address, from, sizeof(address->v4));
    else if (from->sa_family == AF_INET6)
        memcpy(address, from, sizeof(address->v6));
    return address->any.sa_family != AF_UNSPEC;
}

static ProtobufCBinaryData ip_of(const union cm_address *address)
{
    if (address->any.sa_family == AF_INET)
        return (ProtobufCBinaryData){sizeof(struct in_addr), (uint8_t *)&address->v4.sin_addr};
    return (ProtobufCBinaryData){sizeof(struct in6_addr), (uint8_t *)&address->v6.sin6_addr};
}

/* The port has the same place in both families. */
uint16_t cm_address_port(const union cm_address *address)
{
    return ntohs(address->v4.sin_port);
}

void cm_address_set_port(union cm_address *address, uint16_t port)
{
    address->v4.sin_port = htons(port);
}

bool cm_address_is_wildcard(const union cm_address *address)
{
    ProtobufCBinaryData ip = ip_of(address);

    return memcmp(ip.data, &in6addr_any, ip.len) == 0;
}

bool cm_address_is_loopback(const union cm_address *address)
{
    if (address->any.sa_family == AF_INET)
        return ip_of(address).data[0] == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool cm_address_equals(const union cm_address *a, const union cm_address *b)
{
    return a->any.sa_family == b->any.sa_family &&
           memcmp(ip_of(a).data, ip_of(b).data, ip_of(a).len) == 0;
}

const char *cm_address_format(const union cm_address *address, char text[CM_ADDRESS_TEXT_SIZE])
{
    bool is_v4 = address->any.sa_family == AF_INET;
    char ip[INET6_ADDRSTRLEN];

    inet_ntop(is_v4 ? AF_INET : AF_INET6, ip_of(address).data, ip, sizeof(ip));
    snprintf(text, CM_ADDRESS_TEXT_SIZE, is_v4 ? "%s:%u" : "[%s]:%u", ip, cm_address_port(address));
    return text;
}

Verbsd__CmAddress *cm_address_to_message(const union cm_address *address,
                                         Verbsd__CmAddress *message)
{
    if (address->any.sa_family == AF_UNSPEC)
        return NULL;
    verbsd__cm_address__init(message);
    message->ip = ip_of(address);
    message->port = cm_address_port(address);
    if (address->any.sa_family == AF_INET6)
        message->scope_id = address->v6.sin6_scope_id;
    return message;
}

const char *cm_address_from_message(const Verbsd__CmAddress *message, union cm_address *address)
{
    memset(address, 0, sizeof(*address));
    if (!message)
        return NULL;
    if (message->ip.len == sizeof(struct in_addr))
        address->any.sa_family = AF_INET;
    else if (message->ip.len == sizeof(struct in6_addr))
        address->v6 = (struct sockaddr_in6){AF_INET6, .sin6_scope_id = message->scope_id};
    else
        return "ip";
    memcpy(ip_of(address).data, message->ip.data, message->ip.len);
    cm_address_set_port(address, message->port);
    return message->port > UINT16_MAX ? "port" : NULL;
}

void cm_route_to_message(const struct cm_route *route, struct cm_route_message *message)
{
    verbsd__cm_route__init(&message->route);
    message->route.source = cm_address_to_message(&route->source, &message->source);
    message->route.destination = cm_address_to_message(&route->destination, &message->destination);
    if (!route->device[0])
        return;
    message->route.device = (char *)route->device;
    message->route.port_num = route->port_num;
    message->route.sgid = gid_to_bytes(&route->path.sgid);
    message->route.dgid = gid_to_bytes(&route->path.dgid);
    message->route.pkey = ntohs(route->path.pkey);
    if (!route->has_path)
        return;
    verbsd__cm_path__init(&message->path);
    FOR_FIELDS(PATH_FIELDS, COPY, &message->path, &route->path);
    message->path.dlid = ntohs(route->path.dlid);
    message->path.slid = ntohs(route->path.slid);
    message->path.flow_label = ntohl(route->path.flow_label);
    message->route.path = &message->path;
}

void cm_route_from_message(const Verbsd__CmRoute *message, struct cm_route *route)
{
    struct ibv_sa_path_rec *path = &route->path;

    memset(route, 0, sizeof(*route));
    if (!message)
        return;
    cm_address_from_message(message->source, &route->source);
    cm_address_from_message(message->destination, &route->destination);
    snprintf(route->device, sizeof(route->device), "%s", message->device);
    route->port_num = message->port_num;
    gid_from_bytes(message->sgid, &path->sgid);
    gid_from_bytes(message->dgid, &path->dgid);
    path->pkey = htons(message->pkey);
    route->has_path = message->path != NULL;
    if (!message->path)
        return;
    FOR_FIELDS(PATH_FIELDS, COPY, path, message->path);
    path->dlid = htons(message->path->dlid);
    path->slid = htons(message->path->slid);
    path->flow_label = htonl(message->path->flow_label);
    path->reversible = path->numb_path = 1;
    path->mtu_selector = path->rate_selector = path->packet_life_time_selector = SELECTOR_EXACTLY;
}

void cm_conn_to_message(const struct rdma_conn_param *conn, Verbsd__CmParam *message)
{
    verbsd__cm_param__init(message);
    FOR_FIELDS(CONN_FIELDS, COPY, message, conn);
}

void cm_param_to_message(const struct cm_param *param, struct cm_param_message *message)
{
    cm_conn_to_message(&param->conn, &message->param);
    message->param.private_data =
        (ProtobufCBinaryData){param->conn.private_data_len, (uint8_t *)param->private_data};
    message->param.qkey = param->qkey;
    if (!param->ah_attr.port_num)
        return;
    ah_attr_to_message(&param->ah_attr, &message->ah_attr);
    message->param.ah_attr = &message->ah_attr;
}

const char *cm_param_from_message(const Verbsd__CmParam *message, struct cm_param *param)
{
    const char *misfit;

    memset(param, 0, sizeof(*param));
    if (!message)
        return NULL;
    if (message->private_data.len > sizeof(param->private_data))
        return "private_data";
    if (message->private_data.len)
        memcpy(param->private_data, message->private_data.data, message->private_data.len);
    param->conn.private_data_len = message->private_data.len;
    param->qkey = message->qkey;
    misfit = ah_attr_from_message(message->ah_attr, &param->ah_attr);
    FOR_FIELDS(CONN_FIELDS, COPY_AND_CHECK, &param->conn, message);
    return misfit;
}
