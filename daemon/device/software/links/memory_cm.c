/* The memory link's connection manager. Both ends are in the daemon, so messages arrive at once. */
#include "daemon/device/software/cm_ports.h"
#include "daemon/device/software/context.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_ACK_TIMEOUT 14 /* 67 ms */
#define MAX_RETRIES 7

enum phase {
    PHASE_ALONE,
    PHASE_ASKING, /* the request is out */
    PHASE_ASKED,
    PHASE_ANSWERED, /* the side that asked; it has yet to establish */
    PHASE_ACCEPTED,
    PHASE_CONNECTED,
};

struct soft_socket {
    struct cm_socket base;
    struct soft_claim claim; /* a socket that a request made has an address, but holds no port */
    union cm_address destination;
    bool has_path;
    uint8_t tos, ack_timeout;

    enum phase phase;
    struct soft_socket *peer;
    /* What this end's QP is to be set to. It outlasts the peer. */
    bool knows_peer;
    struct rdma_conn_param terms;
};

static struct soft_socket *soft(const struct cm_socket *socket)
{
    return container_of(socket, struct soft_socket, base);
}

static const struct soft_device *device_of(const struct soft_socket *socket)
{
    return container_of(socket->base.device, struct soft_device, base);
}

static bool is_datagram(const struct soft_socket *socket)
{
    return socket->base.space == RDMA_PS_UDP;
}

static int tell(struct soft_socket *socket, struct cm_event event)
{
    socket->base.callbacks->event(&socket->base, &event);
    return 0;
}

/* Gives the former peer, or NULL. */
static struct soft_socket *part(struct soft_socket *socket)
{
    struct soft_socket *peer = socket->peer;

    socket->peer = NULL;
    socket->phase = PHASE_ALONE;
    if (peer) {
        peer->peer = NULL;
        peer->phase = PHASE_ALONE;
    }
    return peer;
}

/* `param` may be NULL. */
static int tell_rejected(struct soft_socket *socket, bool by_peer, const char *reason,
                         const struct cm_param *param)
{
    struct cm_event event = {RDMA_CM_EVENT_REJECTED, 0, reason, param};

    event.status = by_peer ? CM_REJECTED_BY_PEER : CM_REJECTED_NO_LISTENER;
    if (is_datagram(socket)) {
        event.type = RDMA_CM_EVENT_UNREACHABLE;
        event.status = by_peer ? CM_UNREACHABLE_BY_PEER : CM_UNREACHABLE_NO_LISTENER;
    }
    return tell(socket, event);
}

static int soft_open(const struct cm_socket *model, const void *realm, struct cm_socket **result,
                     struct error *error)
{
    struct soft_socket *socket = malloc(sizeof(*socket));

    if (!socket)
        return refuse_no_memory(error);
    *socket = (struct soft_socket){.base = *model,
                                   .claim = {model->device, realm, model->space},
                                   .ack_timeout = DEFAULT_ACK_TIMEOUT};
    socket->base.event_fd = -1;
    *result = &socket->base;
    return 0;
}

static void soft_close(struct cm_socket *base)
{
    struct soft_socket *socket = soft(base);
    enum phase phase = socket->phase;
    struct soft_socket *peer = part(socket);

    if (peer && (phase == PHASE_ACCEPTED || phase == PHASE_CONNECTED))
        tell(peer, (struct cm_event){.type = RDMA_CM_EVENT_DISCONNECTED});
    else if (peer && (phase == PHASE_ASKED || !is_datagram(socket)))
        tell_rejected(peer, true, "the peer's id went before the connection was made", NULL);
    soft_claim_release(&socket->claim);
    free(socket);
}

static void soft_get_route(const struct cm_socket *base, struct cm_route *route)
{
    const struct soft_socket *socket = soft(base);

    *route = (struct cm_route){.source = socket->claim.address, .destination = socket->destination};
    if (cm_address_is_wildcard(&route->source))
        return;
    snprintf(route->device, sizeof(route->device), "%s", base->device->name);
    route->port_num = SOFT_PORT;
    route->path.sgid = device_of(socket)->gids[0].gid;
    route->path.pkey = htons(CM_DEFAULT_PKEY);
    if (socket->destination.any.sa_family != AF_UNSPEC)
        route->path.dgid = device_of(socket)->gids[0].gid;
    route->has_path = socket->has_path;
    if (!socket->has_path)
        return;
    route->path.dlid = route->path.slid = htons(device_of(socket)->port.lid);
    route->path.traffic_class = socket->tos;
    route->path.mtu = IBV_MTU_4096;
    route->path.rate = IBV_RATE_100_GBPS;
    route->path.packet_life_time = DEFAULT_ACK_TIMEOUT - 1;
}

static int soft_set_option(struct cm_socket *base, int option, uint8_t value, struct error *error)
{
    struct soft_socket *socket = soft(base);

    if (option == RDMA_OPTION_ID_TOS) {
        socket->tos = value;
    } else if (option == RDMA_OPTION_ID_ACK_TIMEOUT) {
        socket->ack_timeout = value;
    } else if (option == RDMA_OPTION_ID_REUSEADDR) {
        socket->claim.reuses_address = value;
    } else {
        socket->claim.has_family_only = true;
        socket->claim.family_only = value;
    }
    return 0;
}

static int soft_bind(struct cm_socket *base, const union cm_address *address, struct error *error)
{
    char text[CM_ADDRESS_TEXT_SIZE];

    if (!cm_address_is_wildcard(address) && !cm_address_is_local(address))
        return refuse(error, EADDRNOTAVAIL, "%s is not an address of this host",
                      cm_address_format(address, text));
    return soft_claim_bind(&soft(base)->claim, address, error);
}

static int soft_listen(struct cm_socket *base, int backlog, struct error *error)
{
    return soft_claim_listen(&soft(base)->claim, error);
}

static int soft_resolve_addr(struct cm_socket *base, const union cm_address *destination,
                             int timeout_ms, struct error *error)
{
    struct soft_socket *socket = soft(base);
    union cm_address *source = &socket->claim.address, target = *destination;
    uint16_t port = cm_address_port(source);

    if (cm_address_is_wildcard(&target) && target.any.sa_family == AF_INET)
        target.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    else if (cm_address_is_wildcard(&target))
        target.v6.sin6_addr = in6addr_loopback;
    if (!cm_address_is_local(&target))
        return tell(socket, (struct cm_event){RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH,
                                              device_of(socket)->unreachable.text});
    socket->destination = target;
    if (cm_address_is_wildcard(source)) {
        *source = target;
        cm_address_set_port(source, port);
    }
    return tell(socket, (struct cm_event){.type = RDMA_CM_EVENT_ADDR_RESOLVED});
}

static int soft_resolve_route(struct cm_socket *base, int timeout_ms, struct error *error)
{
    soft(base)->has_path = true;
    return tell(soft(base), (struct cm_event){.type = RDMA_CM_EVENT_ROUTE_RESOLVED});
}

static struct ibv_ah_attr way_to_peer(const struct soft_socket *socket)
{
    return (struct ibv_ah_attr){.dlid = device_of(socket)->port.lid, .port_num = SOFT_PORT};
}

static unsigned fill_init(const struct soft_socket *socket, struct ibv_qp_attr *attr)
{
    unsigned mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;

    attr->port_num = SOFT_PORT;
    if (is_datagram(socket)) {
        attr->qkey = RDMA_UDP_QKEY;
        return mask | IBV_QP_QKEY;
    }
    if (socket->knows_peer || socket->phase == PHASE_ASKING)
        attr->qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (socket->terms.responder_resources)
        attr->qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    return mask | IBV_QP_ACCESS_FLAGS;
}

static int soft_init_qp_attr(struct cm_socket *base, struct ibv_qp_attr *attr, unsigned *mask,
                             struct error *error)
{
    const struct soft_socket *socket = soft(base);

    if (attr->qp_state == IBV_QPS_INIT) {
        *mask = fill_init(socket, attr);
    } else if (!socket->knows_peer) {
        return refuse(error, EINVAL, "a QP cannot leave INIT before its peer is known");
    } else if (attr->qp_state == IBV_QPS_RTR) {
        attr->ah_attr = way_to_peer(socket);
        attr->path_mtu = IBV_MTU_4096;
        attr->dest_qp_num = socket->terms.qp_num;
        attr->max_dest_rd_atomic = socket->terms.responder_resources;
        *mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    } else {
        attr->timeout = socket->ack_timeout;
        attr->retry_cnt = socket->terms.retry_count;
        attr->rnr_retry = socket->terms.rnr_retry_count;
        attr->max_rd_atomic = socket->terms.initiator_depth;
        *mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    }
    return 0;
}

static int choose_depth(const char *name, uint8_t wanted, uint8_t fallback, uint8_t *depth,
                        struct error *error)
{
    *depth = wanted == RDMA_MAX_RESP_RES ? fallback : wanted;
    if (*depth > SOFT_MAX_RD_ATOMIC)
        return refuse(error, EINVAL, "%s is %u; the device allows %d", name, wanted,
                      SOFT_MAX_RD_ATOMIC);
    return 0;
}

/* Makes what the peer will see of `own`: one side's initiator depth is the other's resources. */
static int compose(const struct soft_socket *socket, enum cm_step step, const struct cm_param *own,
                   struct cm_param *seen, struct error *error)
{
    const struct rdma_conn_param *asked = &own->conn;
    bool is_first = step == CM_CONNECT;

    *seen = (struct cm_param){0};
    memcpy(seen->private_data, own->private_data, asked->private_data_len);
    seen->conn.private_data_len = cm_private_data_limit(socket->base.space, step);
    if (step == CM_REJECT || is_datagram(socket))
        return 0;
    seen->conn.qp_num = asked->qp_num;
    seen->conn.srq = asked->srq != 0;
    seen->conn.flow_control = asked->flow_control & 1;
    seen->conn.retry_count = is_first ? MIN(asked->retry_count, MAX_RETRIES) : 0;
    seen->conn.rnr_retry_count = MIN(asked->rnr_retry_count, MAX_RETRIES);
    if (choose_depth("responder_resources", asked->responder_resources,
                     is_first ? SOFT_MAX_RD_ATOMIC : socket->terms.responder_resources,
                     &seen->conn.initiator_depth, error) < 0)
        return -EINVAL;
    return choose_depth("initiator_depth", asked->initiator_depth,
                        is_first ? SOFT_MAX_RD_ATOMIC : socket->terms.initiator_depth,
                        &seen->conn.responder_resources, error);
}

static void keep_own_depths(struct soft_socket *socket, const struct cm_param *sent)
{
    socket->terms.responder_resources = sent->conn.initiator_depth;
    socket->terms.initiator_depth = sent->conn.responder_resources;
}

/* Gives why the listener did not take the request, or NULL. */
static const char *offer(struct soft_socket *socket, struct soft_socket *listener,
                         const struct cm_param *request)
{
    struct soft_socket *child = malloc(sizeof(*child));
    const char *refusal;

    if (!child)
        return "the daemon is out of memory";
    *child = (struct soft_socket){
        .base = listener->base,
        .claim.address = socket->destination,
        .destination = socket->claim.address,
        .has_path = true,
        .tos = socket->tos,
        .ack_timeout = listener->ack_timeout,
        .phase = PHASE_ASKED,
        .peer = socket,
        .knows_peer = true,
        .terms = request->conn,
    };
    refusal = listener->base.callbacks->request(&listener->base, &child->base, request);
    if (refusal) {
        free(child);
        return refusal;
    }
    socket->peer = child;
    socket->phase = PHASE_ASKING;
    return NULL;
}

static int soft_connect(struct cm_socket *base, const struct cm_param *param, struct error *error)
{
    struct soft_socket *socket = soft(base);
    struct soft_claim *listener = soft_find_listener(&socket->claim, &socket->destination);
    struct cm_param request;
    const char *refusal;

    if (compose(socket, CM_CONNECT, param, &request, error) < 0)
        return -EINVAL;
    if (!listener)
        return tell_rejected(socket, false, device_of(socket)->no_listener.text, NULL);
    keep_own_depths(socket, &request);
    socket->terms.retry_count = request.conn.retry_count;
    refusal = offer(socket, container_of(listener, struct soft_socket, claim), &request);
    return refusal ? tell_rejected(socket, true, refusal, NULL) : 0;
}

static int soft_accept(struct cm_socket *base, const struct cm_param *param, struct error *error)
{
    struct soft_socket *socket = soft(base), *peer = socket->peer;
    struct cm_param response;
    uint8_t retry_count;

    if (compose(socket, CM_ACCEPT, param, &response, error) < 0)
        return -EINVAL;
    /* Only the caller of a datagram service can go unnoticed. */
    if (!peer)
        return 0;
    if (is_datagram(socket)) {
        response.conn.qp_num = param->conn.qp_num;
        response.qkey = RDMA_UDP_QKEY;
        response.ah_attr = way_to_peer(socket);
        return tell(part(socket),
                    (struct cm_event){.type = RDMA_CM_EVENT_ESTABLISHED, .param = &response});
    }
    keep_own_depths(socket, &response);
    socket->phase = PHASE_ACCEPTED;
    retry_count = peer->terms.retry_count;
    peer->terms = response.conn;
    peer->terms.retry_count = retry_count;
    peer->knows_peer = true;
    peer->phase = PHASE_ANSWERED;
    return tell(peer,
                (struct cm_event){.type = RDMA_CM_EVENT_CONNECT_RESPONSE, .param = &response});
}

static int soft_reject(struct cm_socket *base, const struct cm_param *param, struct error *error)
{
    struct soft_socket *peer = part(soft(base));
    struct cm_param rejection;

    compose(soft(base), CM_REJECT, param, &rejection, error);
    return peer ? tell_rejected(peer, true, "the peer rejected the connection", &rejection) : 0;
}

static int soft_notify(struct cm_socket *base, struct error *error)
{
    struct soft_socket *socket = soft(base);

    if (socket->phase != PHASE_ACCEPTED)
        return 0;
    socket->phase = PHASE_CONNECTED;
    return tell(socket, (struct cm_event){.type = RDMA_CM_EVENT_ESTABLISHED});
}

static int soft_establish(struct cm_socket *base, struct error *error)
{
    soft(base)->phase = PHASE_CONNECTED;
    return soft_notify(&soft(base)->peer->base, error);
}

static int soft_disconnect(struct cm_socket *base, struct error *error)
{
    struct cm_event event = {.type = RDMA_CM_EVENT_DISCONNECTED};

    tell(part(soft(base)), event);
    return tell(soft(base), event);
}

const struct cm_ops memory_link_cm = {
    .open = soft_open,
    .close = soft_close,
    .get_route = soft_get_route,
    .set_option = soft_set_option,
    .bind = soft_bind,
    .listen = soft_listen,
    .resolve_addr = soft_resolve_addr,
    .resolve_route = soft_resolve_route,
    .init_qp_attr = soft_init_qp_attr,
    .connect = soft_connect,
    .accept = soft_accept,
    .reject = soft_reject,
    .establish = soft_establish,
    .notify = soft_notify,
    .disconnect = soft_disconnect,
};
