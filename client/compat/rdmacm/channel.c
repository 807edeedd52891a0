#include "client/compat/rdmacm/channel.h"

#include "client/compat/ibverbs/report.h"
#include "client/compat/rdmacm/device.h"
#include "client/compat/rdmacm/lock.h"

#include <fcntl.h>
#include <stdlib.h>

/* It changes by one store, so a forked child finds it whole. */
static struct channel *_Atomic spares;

static struct channel *wrap(struct verbsd *verbsd, verbsd_cm_channel handle)
{
    struct channel *channel;

    cm_lock();
    channel = spares;
    if (channel)
        spares = channel->next_spare;
    else
        channel = malloc(sizeof(*channel));
    if (channel)
        *channel = (struct channel){.rdma.fd = handle.fd, .verbsd = verbsd, .handle = handle};
    cm_unlock();
    return channel;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
    /* Listing makes a new connection if the daemon has restarted. */
    struct ibv_device **list = device_list(NULL);
    struct verbsd *verbsd = list ? verbsd_compat_connection() : NULL;
    verbsd_cm_channel handle;
    struct channel *channel;
    int result;

    ibv_free_device_list(list);
    if (!verbsd)
        return NULL;
    result = verbsd_cm_create_channel(verbsd, &handle);
    if (result < 0)
        return as_null(result);
    fcntl(handle.fd, F_SETFL, fcntl(handle.fd, F_GETFL) & ~O_NONBLOCK);
    channel = wrap(verbsd, handle);
    if (channel)
        return &channel->rdma;
    verbsd_destroy(verbsd, handle.id, 0, NULL);
    return as_null(-ENOMEM);
}

void rdma_destroy_event_channel(struct rdma_event_channel *rdma)
{
    struct channel *channel = channel_of(rdma);

    cm_lock();
    if (channel->handle.id) {
        verbsd_destroy(channel->verbsd, channel->handle.id, 0, NULL);
        channel->handle.id = 0;
        channel->next_spare = spares;
        spares = channel;
    }
    cm_unlock();
}
