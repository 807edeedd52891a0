/* The short way to connect QPs. */
#include "client/lib/verbs/verbs.h"

#include <string.h>

#define ADDRESS_VERSION 1
#define PSN_MASK 0xffffff
#define MAX_READ_DEPTH 16
#define HOP_LIMIT 64
#define ACK_TIMEOUT_67_MS 14
#define MOST_RETRIES 7 /* for receiver-not-ready, this means no limit */

/* What a struct verbsd_qp_address holds. It goes between hosts, so it only ever grows. */
struct address {
    uint8_t version, mtu, responder_depth, is_global;
    __be32 qp_num, psn;
    __be16 lid, reserved;
    union ibv_gid gid;
};

static_assert(sizeof(struct address) == 32, "released layout");

/* What the mirror knows of a QP. */
struct endpoint {
    verbsd_context context;
    enum ibv_qp_type type;
    uint32_t number;
    struct route route;
};

static int get_endpoint(struct verbsd *connection, verbsd_qp qp, struct endpoint *endpoint)
{
    struct object *object;
    int error = object_lock(connection, qp.id, KIND_QP, &object);

    if (error)
        return error;
    *endpoint = (struct endpoint){.context = {.id = object->context_id},
                                  .type = object->type,
                                  .number = object->queues->qp.number,
                                  .route = object->queues->qp.route};
    connection_unlock(connection);
    if (endpoint->type == IBV_QPT_UD)
        return fail(EINVAL, "a UD QP is not connected; use verbsd_modify_qp()");
    return 0;
}

static int keep_route(struct verbsd *connection, verbsd_qp qp, const struct route *route)
{
    struct object *object;
    int error = object_lock(connection, qp.id, KIND_QP, &object);

    if (error)
        return error;
    object->queues->qp.route = *route;
    connection_unlock(connection);
    return 0;
}

static int choose_port(struct verbsd *connection, verbsd_context context, struct route *route,
                       struct ibv_port_attr *port)
{
    struct ibv_device_attr device;
    int error = verbsd_query_device(connection, context, &device);

    for (unsigned number = 1; !error && number <= device.phys_port_cnt; number++) {
        error = verbsd_query_port(connection, context, number, port, sizeof(*port));
        if (error || port->state != IBV_PORT_ACTIVE)
            continue;
        *route = (struct route){.psn = monotonic_ns() & PSN_MASK,
                                .port = number,
                                .mtu = port->active_mtu,
                                .responder_depth = MIN(device.max_qp_rd_atom, MAX_READ_DEPTH),
                                .initiator_depth = MIN(device.max_qp_init_rd_atom, MAX_READ_DEPTH),
                                .is_global = port->link_layer == IBV_LINK_LAYER_ETHERNET ||
                                             (port->flags & IBV_QPF_GRH_REQUIRED)};
        return 0;
    }
    return error ?: fail(ENETDOWN, "the device has no active port");
}

/* On Ethernet: RoCE v2 over IPv4, then over routable IPv6, then link-local, then RoCE v1. */
static int score_for_connecting(const struct ibv_gid_entry *entry, const void *wanted)
{
    if (entry->gid_type == IBV_GID_TYPE_IB)
        return GID_SCORE_BEST;
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return 1;
    if (gid_is_ipv4(&entry->gid))
        return GID_SCORE_BEST;
    return IN6_IS_ADDR_LINKLOCAL((const struct in6_addr *)entry->gid.raw) ? 2 : 3;
}

/* With the first P_Key that is set and allowed. Only a refusal tells that a tenant's is another. */
static int enter_init(struct verbsd *connection, verbsd_qp qp, const struct endpoint *own,
                      const struct ibv_port_attr *port)
{
    const unsigned mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                               .port_num = own->route.port,
                               .qp_access_flags = IBV_ACCESS_REMOTE_WRITE};
    bool was_refused = false;

    if (own->type != IBV_QPT_UC)
        attr.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    for (; attr.pkey_index < port->pkey_tbl_len; attr.pkey_index++) {
        __be16 pkey;
        int error =
            verbsd_query_pkey(connection, own->context, attr.port_num, attr.pkey_index, &pkey);

        if (error == -ENODATA || (!error && !(be16toh(pkey) & 0x7fff)))
            continue;
        if (!error)
            error = verbsd_modify_qp(connection, qp, &attr, mask);
        if (error != -EACCES && error != -EPERM)
            return error;
        was_refused = true;
    }
    if (was_refused)
        return fail(EACCES, "port %u has no P_Key that is among this tenant's pkeys",
                    attr.port_num);
    attr.pkey_index = 0;
    return verbsd_modify_qp(connection, qp, &attr, mask);
}

int verbsd_prepare_qp(struct verbsd *connection, verbsd_qp qp, struct verbsd_qp_address *own)
{
    struct endpoint endpoint;
    struct ibv_port_attr port;
    struct ibv_gid_entry gid;
    struct address address;
    int error = get_endpoint(connection, qp, &endpoint)
                    ?: choose_port(connection, endpoint.context, &endpoint.route, &port);

    if (error)
        return error;
    error = gid_search(connection, endpoint.context, endpoint.route.port, port.gid_tbl_len,
                       score_for_connecting, NULL, &gid);
    if (error == -ENODATA)
        return fail(EADDRNOTAVAIL, "port %u has no usable GID", endpoint.route.port);
    if (error)
        return error;
    endpoint.route.gid_index = gid.gid_index;
    error = enter_init(connection, qp, &endpoint, &port);
    if (error)
        return error;

    address = (struct address){.version = ADDRESS_VERSION,
                               .mtu = endpoint.route.mtu,
                               .responder_depth = endpoint.route.responder_depth,
                               .is_global = endpoint.route.is_global,
                               .qp_num = htobe32(endpoint.number),
                               .psn = htobe32(endpoint.route.psn),
                               .lid = htobe16(port.lid),
                               .gid = gid.gid};
    memset(own, 0, sizeof(*own));
    memcpy(own->bytes, &address, sizeof(address));
    return keep_route(connection, qp, &endpoint.route);
}

static unsigned mask_for_rtr(enum ibv_qp_type type)
{
    const unsigned mask =
        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;

    if (type == IBV_QPT_UC || type == IBV_QPT_XRC_SEND)
        return mask;
    return mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
}

static unsigned mask_for_rts(enum ibv_qp_type type)
{
    const unsigned mask = IBV_QP_STATE | IBV_QP_SQ_PSN;

    if (type == IBV_QPT_UC)
        return mask;
    if (type == IBV_QPT_XRC_RECV)
        return mask | IBV_QP_TIMEOUT;
    return mask | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
}

static struct ibv_qp_attr attr_towards(const struct route *route, const struct address *peer)
{
    struct ibv_qp_attr attr = {
        .path_mtu = MIN(route->mtu, peer->mtu),
        .dest_qp_num = be32toh(peer->qp_num),
        .rq_psn = be32toh(peer->psn),
        .sq_psn = route->psn,
        .max_dest_rd_atomic = route->responder_depth,
        .max_rd_atomic = MIN(route->initiator_depth, peer->responder_depth),
        .min_rnr_timer = RNR_TIMER_640_US,
        .timeout = ACK_TIMEOUT_67_MS,
        .retry_cnt = MOST_RETRIES,
        .rnr_retry = MOST_RETRIES,
        .ah_attr = {.dlid = be16toh(peer->lid), .port_num = route->port},
    };

    if (route->is_global || peer->is_global) {
        attr.ah_attr.is_global = 1;
        attr.ah_attr.grh = (struct ibv_global_route){
            .dgid = peer->gid, .sgid_index = route->gid_index, .hop_limit = HOP_LIMIT};
    }
    return attr;
}

/* A tenant may be held to some traffic classes. The one that is found is tried first next time. */
static int enter_rtr(struct verbsd *connection, verbsd_qp qp, struct ibv_qp_attr *attr,
                     unsigned mask)
{
    uint8_t *traffic_class = &attr->ah_attr.grh.traffic_class;
    const uint8_t first = connection->traffic_class;
    int error;

    attr->qp_state = IBV_QPS_RTR;
    *traffic_class = first;
    do
        error = verbsd_modify_qp(connection, qp, attr, mask);
    while (error == -EACCES && attr->ah_attr.is_global && ++*traffic_class != first);
    if (!error)
        connection->traffic_class = *traffic_class;
    return error;
}

int verbsd_connect_qp(struct verbsd *connection, verbsd_qp qp, const struct verbsd_qp_address *peer)
{
    struct endpoint own;
    struct ibv_qp_attr attr;
    struct address address;
    int error = get_endpoint(connection, qp, &own);

    if (error)
        return error;
    if (!own.route.port)
        return fail(EINVAL, "the QP has not been through verbsd_prepare_qp()");
    memcpy(&address, peer->bytes, sizeof(address));
    if (address.version != ADDRESS_VERSION)
        return fail(EINVAL, "the peer's address did not come from verbsd_prepare_qp()");

    attr = attr_towards(&own.route, &address);
    error = enter_rtr(connection, qp, &attr, mask_for_rtr(own.type));
    if (error)
        return error;
    attr.qp_state = IBV_QPS_RTS;
    return verbsd_modify_qp(connection, qp, &attr, mask_for_rts(own.type));
}
