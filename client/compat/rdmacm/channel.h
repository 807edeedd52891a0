/* Event channels. */
#pragma once

#include "util/macros.h"

#include <verbsd_cm.h>

/*
 * Reused, and never freed: programs such as rping destroy a channel while another thread is in
 * rdma_get_cm_event(), or on its way there. The lock guards `handle`, whose id is then 0.
 */
struct channel {
    struct rdma_event_channel rdma;
    struct verbsd *verbsd;
    verbsd_cm_channel handle;
    struct channel *next_spare;
};

static inline struct channel *channel_of(struct rdma_event_channel *channel)
{
    return container_of(channel, struct channel, rdma);
}
