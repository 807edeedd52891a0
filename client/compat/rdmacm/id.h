/*
 * Connection ids. Inside the library a failure is a negative errno, from libverbsd or from verbs,
 * and becomes -1 on the way out.
 */
#pragma once

#include "client/compat/ibverbs/report.h"
#include "client/compat/rdmacm/channel.h"
#include "client/compat/rdmacm/device.h"
#include "util/list.h"

/* It is its handle's user data. */
struct id {
    struct rdma_cm_id rdma;
    struct verbsd *verbsd;
    verbsd_cm_id handle;
    struct device *device;
    struct ibv_sa_path_rec path;
    struct list posted;             /* its own events, not yet taken; under the lock */
    struct rdma_addrinfo *resolved; /* until rdma_query_addrinfo(); under the lock */
    unsigned unacknowledged;        /* events; under the lock */
    bool is_synchronous;            /* it owns its channel, and its calls wait for their events */
    bool failed_to_connect; /* the program has had CONNECT_ERROR, and hears no more of the peer */
    uint8_t asked_initiator_depth, asked_responder_resources; /* by the request that made it */
    bool makes_qps; /* a listening endpoint gives each request a QP like this: */
    struct ibv_qp_init_attr request_qp;
};

static inline struct id *id_of(struct rdma_cm_id *id)
{
    return container_of(id, struct id, rdma);
}

static inline bool id_is_datagram(const struct id *id)
{
    return id->rdma.ps == RDMA_PS_UDP;
}

/* These three need the lock. */

/* Gives `handle` a copy of `model`. If it cannot, it destroys `handle`. */
struct id *id_wrap(const struct rdma_cm_id *model, verbsd_cm_id handle);
/* Shows the program what is known of the id's two ends, and of its device. */
int id_set_route(struct id *id, const struct verbsd_cm_route *route);
/* Waits for its events to be acknowledged. It leaves the id's channel alone. */
int id_destroy(struct id *id);

/* Acknowledges the event that a synchronous id keeps for the program to read. */
void id_drop_event(struct id *id);
/* Ends a call that causes an event, which a synchronous id waits for. Gives 0 or -1. */
int id_complete(struct id *id, int result);
