/* Endpoints: synchronous ids that come with an address, and with a QP. */
#include "client/compat/rdmacm/id.h"

#include <rdma/rdma_verbs.h>
#include <stdlib.h>

#define RESOLVE_TIMEOUT_MS 2000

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
