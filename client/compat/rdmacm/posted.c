#include "client/compat/rdmacm/posted.h"

#include "client/compat/rdmacm/lock.h"
#include "client/compat/rdmacm/newer.h"

#include <stdlib.h>
#include <string.h>

#define RESOLVE_TIMEOUT_MS 1000

struct posted {
    struct list link;
    verbsd_cm_id carrier;
    int type, status;
    uint64_t argument;
};

static void discard(struct id *id, struct posted *posted)
{
    verbsd_destroy(id->verbsd, posted->carrier.id, 0, NULL);
    list_remove(&posted->link);
    free(posted);
}

int posted_add(struct id *id, int type, int status, uint64_t argument)
{
    struct sockaddr_in loopback = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct posted *posted = malloc(sizeof(*posted));
    int result;

    if (!posted)
        return -ENOMEM;
    *posted = (struct posted){.type = type, .status = status, .argument = argument};
    result = verbsd_cm_create_id(id->verbsd, channel_of(id->rdma.channel)->handle, RDMA_PS_TCP,
                                 &posted->carrier);
    if (result < 0) {
        free(posted);
        return result;
    }
    list_append(&id->posted, &posted->link);
    verbsd_set_user_data(id->verbsd, posted->carrier.id, id);
    result = verbsd_cm_resolve_addr(id->verbsd, posted->carrier, NULL, (struct sockaddr *)&loopback,
                                    RESOLVE_TIMEOUT_MS);
    if (result < 0)
        discard(id, posted);
    return result;
}

bool posted_take(struct id *id, verbsd_cm_id carrier, struct rdma_cm_event *event)
{
    struct posted *oldest = NULL;

    list_for_each_safe (posted, &id->posted, struct posted, link) {
        oldest = oldest ?: posted;
        if (posted->carrier.id != carrier.id)
            continue;
        /* Carriers may overtake each other. The events do not. */
        posted->carrier = oldest->carrier;
        oldest->carrier = carrier;
        *event = (struct rdma_cm_event){&id->rdma, .event = oldest->type, .status = oldest->status};
        memcpy(&event->param, &oldest->argument, sizeof(oldest->argument)); /* param.arg */
        discard(id, oldest);
        return true;
    }
    return false;
}

void posted_migrate(struct id *id, verbsd_cm_channel channel)
{
    list_for_each_safe (posted, &id->posted, struct posted, link)
        verbsd_cm_migrate_id(id->verbsd, posted->carrier, channel);
}

void posted_drop(struct id *id)
{
    list_for_each_safe (posted, &id->posted, struct posted, link)
        discard(id, posted);
}

int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status,
                        uint64_t arg)
{
    int result;

    if (!id || (int)event != EVENT_USER)
        return as_minus_one(-EINVAL);
    cm_lock();
    result = posted_add(id_of(id), EVENT_USER, status, arg);
    cm_unlock();
    return as_minus_one(result);
}
