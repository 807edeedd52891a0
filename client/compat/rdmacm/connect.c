/* The steps from an address to a connection, and back. */
#include "client/compat/rdmacm/id.h"
#include "client/compat/rdmacm/newer.h"

#include <rdma/rdma_verbs.h>
#include <stdlib.h>
#include <string.h>

#define MAX_RETRIES 7
#define RESOLVE_TIMEOUT_MS 2000

/* Ends a call that causes an event, which a synchronous id waits for. Gives 0 or -1. */
static int complete(struct id *id, int result)
{
    struct rdma_cm_event **event = &id->rdma.event;

    if (result < 0 || !id->is_synchronous)
        return as_minus_one(result);
    id_drop_event(id);
    if (rdma_get_cm_event(id->rdma.channel, event) < 0)
        return -1;
    if ((*event)->event == RDMA_CM_EVENT_REJECTED)
        return as_minus_one(-ECONNREFUSED);
    return as_minus_one(-abs((*event)->status));
}

/* Ends a call that gave the id an address, and maybe a device with it. */
static int learn_address(struct id *id, int result)
{
    struct verbsd_cm_route route;

    if (result < 0)
        return as_minus_one(result);
    cm_lock();
    result = verbsd_cm_query(id->verbsd, id->handle, &route) ?: id_set_route(id, &route);
    cm_unlock();
    return as_minus_one(result);
}

int rdma_bind_addr(struct rdma_cm_id *rdma, struct sockaddr *addr)
{
    struct id *id = id_of(rdma);

    return learn_address(id, addr ? verbsd_cm_bind(id->verbsd, id->handle, addr) : -EINVAL);
}

int rdma_listen(struct rdma_cm_id *rdma, int backlog)
{
    struct id *id = id_of(rdma);

    return learn_address(id, verbsd_cm_listen(id->verbsd, id->handle, backlog));
}

int rdma_resolve_addr(struct rdma_cm_id *rdma, struct sockaddr *src_addr, struct sockaddr *dst_addr,
                      int timeout_ms)
{
    struct id *id = id_of(rdma);
    int result;

    if (!dst_addr)
        return as_minus_one(-EINVAL);
    /* The event has a better address, so no thread may take it before this one is stored. */
    cm_lock();
    result = verbsd_cm_resolve_addr(id->verbsd, id->handle, src_addr, dst_addr, timeout_ms);
    if (result == 0)
        memmove(&rdma->route.addr.dst_storage, dst_addr,
                dst_addr->sa_family == AF_INET ? sizeof(struct sockaddr_in)
                                               : sizeof(struct sockaddr_in6));
    cm_unlock();
    return complete(id, result);
}

static int announce(struct id *id, struct rdma_addrinfo *answer)
{
    int result;

    cm_lock();
    result = id->resolved ? -EBUSY : id_post_event(id, EVENT_ADDRINFO_RESOLVED, 0, 0);
    if (result >= 0)
        id->resolved = answer;
    cm_unlock();
    if (result < 0)
        rdma_freeaddrinfo(answer);
    return result;
}

/* Like librdmacm's, it looks the name up at once, and fails as rdma_getaddrinfo() does. */
int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service,
                          const struct rdma_addrinfo *hints)
{
    struct rdma_addrinfo *answer = NULL;
    int result;

    if (!id)
        return as_minus_one(-EINVAL);
    if (hints && (hints->ai_flags & RAI_SA))
        return as_minus_one(-EOPNOTSUPP);
    result = rdma_getaddrinfo(node, service, hints, &answer);
    return result ?: complete(id_of(id), announce(id_of(id), answer));
}

int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **info)
{
    struct rdma_addrinfo *answer;

    if (!id || !info)
        return as_minus_one(-EINVAL);
    cm_lock();
    answer = id_of(id)->resolved;
    id_of(id)->resolved = NULL;
    cm_unlock();
    if (!answer)
        return as_minus_one(-ENOENT);
    *info = answer;
    return 0;
}

int rdma_resolve_route(struct rdma_cm_id *rdma, int timeout_ms)
{
    struct id *id = id_of(rdma);

    return complete(id, verbsd_cm_resolve_route(id->verbsd, id->handle, timeout_ms));
}

/* "As much as there is" has one value for both depths. */
static int fill_depth(uint8_t *depth, uint8_t offered, uint8_t limit)
{
    if (*depth == RDMA_MAX_RESP_RES)
        *depth = MIN(offered, limit);
    return *depth > limit ? -EINVAL : 0;
}

/* Fills in what the program left open. The depths are those on offer, if it wants the most. */
static int fill_param(const struct id *id, const struct rdma_conn_param *given,
                      uint8_t initiator_depth, uint8_t responder_resources,
                      struct rdma_conn_param *param)
{
    const struct ibv_qp *qp = id->rdma.qp;

    if (!id->device || (!given && !qp && !id_is_datagram(id)))
        return -EINVAL;
    *param = given ? *given
                   : (struct rdma_conn_param){.responder_resources = RDMA_MAX_RESP_RES,
                                              .initiator_depth = RDMA_MAX_INIT_DEPTH,
                                              .retry_count = MAX_RETRIES,
                                              .rnr_retry_count = MAX_RETRIES};
    if (qp) {
        param->qp_num = qp->qp_num;
        param->srq = qp->srq != NULL;
    }
    if (id_is_datagram(id))
        return 0;
    return fill_depth(&param->initiator_depth, initiator_depth, id->device->max_initiator_depth)
               ?: fill_depth(&param->responder_resources, responder_resources,
                             id->device->max_responder_resources);
}

int rdma_connect(struct rdma_cm_id *rdma, struct rdma_conn_param *conn_param)
{
    struct id *id = id_of(rdma);
    struct rdma_conn_param param;

    return complete(id, fill_param(id, conn_param, RDMA_MAX_INIT_DEPTH, RDMA_MAX_RESP_RES, &param)
                            ?: verbsd_cm_connect(id->verbsd, id->handle, &param));
}

int rdma_accept(struct rdma_cm_id *rdma, struct rdma_conn_param *conn_param)
{
    struct id *id = id_of(rdma);
    struct rdma_conn_param param;
    int error = -fill_param(id, conn_param, id->asked_initiator_depth,
                            id->asked_responder_resources, &param);

    if (error)
        return as_minus_one(-error);
    /* No event follows for a datagram service. */
    if (id_is_datagram(id))
        return as_minus_one(verbsd_cm_accept(id->verbsd, id->handle, &param));
    error = as_errno(id_connect_qp(id, &param));
    if (error)
        return as_minus_one(-error);
    error = as_errno(verbsd_cm_accept(id->verbsd, id->handle, &param));
    if (error)
        id_flush_qp(id);
    return complete(id, -error);
}

int rdma_reject(struct rdma_cm_id *rdma, const void *private_data, uint8_t private_data_len)
{
    struct id *id = id_of(rdma);

    return as_minus_one(verbsd_cm_reject(id->verbsd, id->handle, private_data, private_data_len));
}

int rdma_establish(struct rdma_cm_id *rdma)
{
    struct id *id = id_of(rdma);

    return as_minus_one(rdma->qp ? -EINVAL : verbsd_cm_establish(id->verbsd, id->handle));
}

int rdma_notify(struct rdma_cm_id *rdma, enum ibv_event_type event)
{
    struct id *id = id_of(rdma);

    return as_minus_one(verbsd_cm_notify(id->verbsd, id->handle, event));
}

int rdma_disconnect(struct rdma_cm_id *rdma)
{
    struct id *id = id_of(rdma);

    if (!id->device)
        return as_minus_one(-EINVAL);
    return complete(id, id_flush_qp(id) ?: verbsd_cm_disconnect(id->verbsd, id->handle));
}

/* Endpoints: synchronous ids that come with an address, and with a QP. */

static int prepare_to_listen(struct id *id, const struct rdma_addrinfo *address, struct ibv_pd *pd,
                             const struct ibv_qp_init_attr *attr)
{
    if (rdma_bind_addr(&id->rdma, address->ai_src_addr) < 0)
        return -1;
    if (pd)
        id->rdma.pd = pd;
    if (attr) {
        id->makes_qps = true;
        id->request_qp = *attr;
        id->request_qp.qp_type = id->rdma.qp_type;
    }
    return 0;
}

static int prepare_to_connect(struct rdma_cm_id *id, const struct rdma_addrinfo *address,
                              struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
    /* These come from ibacm, which our rdma_getaddrinfo() does not ask. */
    if (address->ai_route_len || address->ai_connect_len)
        return as_minus_one(-EOPNOTSUPP);
    if (rdma_resolve_addr(id, address->ai_src_addr, address->ai_dst_addr, RESOLVE_TIMEOUT_MS) < 0 ||
        rdma_resolve_route(id, RESOLVE_TIMEOUT_MS) < 0)
        return -1;
    if (!attr)
        return 0;
    attr->qp_type = id->qp_type;
    return rdma_create_qp(id, pd, attr);
}

static int give_up(struct rdma_cm_id *id)
{
    int error = errno;

    rdma_destroy_ep(id);
    errno = error;
    return -1;
}

int rdma_create_ep(struct rdma_cm_id **id, struct rdma_addrinfo *res, struct ibv_pd *pd,
                   struct ibv_qp_init_attr *qp_init_attr)
{
    struct rdma_cm_id *made;

    if (rdma_create_id(NULL, &made, NULL, res->ai_port_space) < 0)
        return -1;
    if (res->ai_qp_type)
        made->qp_type = res->ai_qp_type;
    if (res->ai_flags & RAI_PASSIVE ? prepare_to_listen(id_of(made), res, pd, qp_init_attr)
                                    : prepare_to_connect(made, res, pd, qp_init_attr))
        return give_up(made);
    *id = made;
    return 0;
}

void rdma_destroy_ep(struct rdma_cm_id *id)
{
    if (id->qp)
        rdma_destroy_qp(id);
    rdma_destroy_srq(id);
    rdma_destroy_id(id);
}

int rdma_get_request(struct rdma_cm_id *listen, struct rdma_cm_id **id)
{
    struct id *listener = id_of(listen);
    struct ibv_qp_init_attr attr = listener->request_qp;
    struct rdma_cm_event *event;
    struct rdma_cm_id *made;

    if (!listener->is_synchronous)
        return as_minus_one(-EINVAL);
    id_drop_event(listener);
    if (rdma_get_cm_event(listen->channel, &event) < 0)
        return -1;
    if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST) {
        listen->event = event;
        return as_minus_one(-abs(event->status) ?: -EINVAL);
    }
    made = event->id;
    made->event = event;
    if (listener->makes_qps && rdma_create_qp(made, listen->pd, &attr) < 0)
        return give_up(made);
    *id = made;
    return 0;
}
