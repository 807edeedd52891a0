/* The steps from an address to a connection, and back. */
#include "client/compat/rdmacm/lock.h"
#include "client/compat/rdmacm/qp.h"

#include <string.h>

#define MAX_RETRIES 7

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
    return id_complete(id, result);
}

int rdma_resolve_route(struct rdma_cm_id *rdma, int timeout_ms)
{
    struct id *id = id_of(rdma);

    return id_complete(id, verbsd_cm_resolve_route(id->verbsd, id->handle, timeout_ms));
}

/* "As much as there is" has one value for both depths. */
static int settle_depth(uint8_t *depth, uint8_t offered, uint8_t limit)
{
    if (*depth == RDMA_MAX_RESP_RES)
        *depth = MIN(offered, limit);
    return *depth > limit ? -EINVAL : 0;
}

/* Fills in what the program left open. The depths are those on offer, if it wants the most. */
static int settle(const struct id *id, const struct rdma_conn_param *given, uint8_t initiator_depth,
                  uint8_t responder_resources, struct rdma_conn_param *param)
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
    return settle_depth(&param->initiator_depth, initiator_depth, id->device->max_initiator_depth)
               ?: settle_depth(&param->responder_resources, responder_resources,
                               id->device->max_responder_resources);
}

int rdma_connect(struct rdma_cm_id *rdma, struct rdma_conn_param *conn_param)
{
    struct id *id = id_of(rdma);
    struct rdma_conn_param param;

    return id_complete(id, settle(id, conn_param, RDMA_MAX_INIT_DEPTH, RDMA_MAX_RESP_RES, &param)
                               ?: verbsd_cm_connect(id->verbsd, id->handle, &param));
}

int rdma_accept(struct rdma_cm_id *rdma, struct rdma_conn_param *conn_param)
{
    struct id *id = id_of(rdma);
    struct rdma_conn_param param;
    int error =
        -settle(id, conn_param, id->asked_initiator_depth, id->asked_responder_resources, &param);

    if (error)
        return as_minus_one(-error);
    /* No event follows for a datagram service. */
    if (id_is_datagram(id))
        return as_minus_one(verbsd_cm_accept(id->verbsd, id->handle, &param));
    error = as_errno(qp_connect(id, &param));
    if (error)
        return as_minus_one(-error);
    error = as_errno(verbsd_cm_accept(id->verbsd, id->handle, &param));
    if (error)
        qp_flush(id);
    return id_complete(id, -error);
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
    return id_complete(id, qp_flush(id) ?: verbsd_cm_disconnect(id->verbsd, id->handle));
}
