#include "client/compat/rdmacm/id.h"

#include "client/compat/rdmacm/lock.h"
#include "client/compat/rdmacm/posted.h"

#include <stdlib.h>

struct id *id_wrap(const struct rdma_cm_id *model, verbsd_cm_id handle)
{
    struct verbsd *verbsd = channel_of(model->channel)->verbsd;
    struct id *id = calloc(1, sizeof(*id));

    if (!id) {
        verbsd_destroy(verbsd, handle.id, 0, NULL);
        return NULL;
    }
    id->rdma.channel = model->channel;
    id->rdma.context = model->context;
    id->rdma.ps = model->ps;
    id->rdma.qp_type = model->qp_type;
    id->verbsd = verbsd;
    id->handle = handle;
    list_init(&id->posted);
    verbsd_set_user_data(verbsd, handle.id, id);
    return id;
}

static int create_on_channel(const struct rdma_cm_id *model, struct id **id)
{
    struct channel *channel = channel_of(model->channel);
    verbsd_cm_id handle;
    int result = verbsd_cm_create_id(channel->verbsd, channel->handle, model->ps, &handle);

    if (result < 0)
        return result;
    cm_lock();
    *id = id_wrap(model, handle);
    cm_unlock();
    return *id ? 0 : -ENOMEM;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
                   enum rdma_port_space ps)
{
    struct rdma_cm_id model = {
        .channel = channel ?: rdma_create_event_channel(),
        .context = context,
        .ps = ps,
        .qp_type = ps == RDMA_PS_UDP ? IBV_QPT_UD : IBV_QPT_RC,
    };
    struct id *made = NULL;
    int error;

    if (!model.channel)
        return -1;
    error = as_errno(create_on_channel(&model, &made));
    if (!made) {
        if (!channel)
            rdma_destroy_event_channel(model.channel);
        return as_minus_one(-error);
    }
    made->is_synchronous = !channel;
    *id = &made->rdma;
    return 0;
}

static void wait_for_acknowledgements(struct id *id)
{
    while (id->unacknowledged)
        cm_wait();
}

int id_destroy(struct id *id)
{
    int result = verbsd_destroy(id->verbsd, id->handle.id, 0, NULL);

    if (result < 0 && !is_disconnected(result))
        return result;
    posted_drop(id);
    /* The threads that hold these events may have stayed in the parent. */
    if (result == -ECHILD && id->unacknowledged)
        return 0;
    wait_for_acknowledgements(id);
    if (id->device)
        device_put(id->device);
    rdma_freeaddrinfo(id->resolved);
    free(id);
    return 0;
}

int rdma_destroy_id(struct rdma_cm_id *rdma)
{
    struct id *id = id_of(rdma);
    struct rdma_event_channel *own_channel = id->is_synchronous ? rdma->channel : NULL;
    int result;

    id_drop_event(id);
    cm_lock();
    result = id_destroy(id);
    cm_unlock();
    if (result == 0 && own_channel)
        rdma_destroy_event_channel(own_channel);
    return as_minus_one(result);
}

int rdma_migrate_id(struct rdma_cm_id *rdma, struct rdma_event_channel *channel)
{
    struct id *id = id_of(rdma);
    struct rdma_event_channel *former = rdma->channel, *target;
    bool was_synchronous = id->is_synchronous;
    int error;

    if (was_synchronous && (!channel || channel == former))
        return as_minus_one(-EINVAL);
    target = channel ?: rdma_create_event_channel();
    if (!target)
        return -1;
    id_drop_event(id);
    cm_lock();
    error = as_errno(verbsd_cm_migrate_id(id->verbsd, id->handle, channel_of(target)->handle));
    if (!error) {
        posted_migrate(id, channel_of(target)->handle);
        rdma->channel = target;
        id->is_synchronous = !channel;
        wait_for_acknowledgements(id);
    }
    cm_unlock();
    if (error ? !channel : was_synchronous)
        rdma_destroy_event_channel(error ? target : former);
    return as_minus_one(-error);
}

int id_set_route(struct id *id, const struct verbsd_cm_route *route)
{
    struct rdma_route *shown = &id->rdma.route;
    int result;

    shown->addr.src_storage = route->source;
    shown->addr.dst_storage = route->destination;
    shown->addr.addr.ibaddr =
        (struct rdma_ib_addr){route->path.sgid, route->path.dgid, route->path.pkey};
    if (route->has_path) {
        id->path = route->path;
        shown->path_rec = &id->path;
        shown->num_paths = 1;
    }
    if (id->device || !route->device[0])
        return 0;
    result = device_get(id->verbsd, route->device, &id->device);
    if (!id->device)
        return result;
    id->rdma.verbs = id->device->context;
    id->rdma.pd = id->device->pd;
    id->rdma.port_num = route->port_num;
    return 0;
}

void id_drop_event(struct id *id)
{
    if (id->rdma.event)
        rdma_ack_cm_event(id->rdma.event);
    id->rdma.event = NULL;
}

int id_complete(struct id *id, int result)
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

int rdma_set_option(struct rdma_cm_id *rdma, int level, int optname, void *optval, size_t optlen)
{
    struct id *id = id_of(rdma);
    bool is_flag = optname == RDMA_OPTION_ID_REUSEADDR || optname == RDMA_OPTION_ID_AFONLY;
    bool is_byte = optname == RDMA_OPTION_ID_TOS || optname == RDMA_OPTION_ID_ACK_TIMEOUT;

    if (level == RDMA_OPTION_IB && optname == RDMA_OPTION_IB_PATH)
        return as_minus_one(-EOPNOTSUPP);
    if (level != RDMA_OPTION_ID || !(is_flag || is_byte))
        return as_minus_one(-ENOSYS);
    if (!optval || optlen != (is_flag ? sizeof(int) : sizeof(uint8_t)))
        return as_minus_one(-EINVAL);
    return as_minus_one(verbsd_cm_set_option(id->verbsd, id->handle, optname,
                                             is_flag ? *(int *)optval != 0 : *(uint8_t *)optval));
}

/* An id with no address yet has zeroes there. */
_Static_assert(offsetof(struct sockaddr_in, sin_port) == offsetof(struct sockaddr_in6, sin6_port),
               "both families keep the port in one place");

__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
    return id->route.addr.src_sin.sin_port;
}

__be16 rdma_get_dst_port(struct rdma_cm_id *id)
{
    return id->route.addr.dst_sin.sin_port;
}
