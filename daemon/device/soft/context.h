/* The device's shared state, its contexts and their owners, and the objects that a context holds.
 */
#pragma once

#include "daemon/device/device.h"
#include "daemon/device/soft/capacity.h"
#include "daemon/device/soft/fifo.h"
#include "daemon/device/soft/numbers.h"
#include "daemon/device/soft/timers.h"
#include "util/list.h"

/* In an order in which they can be destroyed. */
enum soft_kind {
    SOFT_QP,
    SOFT_SRQ,
    SOFT_MW,
    SOFT_MR,
    SOFT_AH,
    SOFT_CQ,
    SOFT_XRCD,
    SOFT_PD,
    SOFT_KIND_COUNT,
};

struct soft_device {
    struct device base;
    struct fifo_pool pool;
    uint64_t now_ns;          /* as of the latest progress call */
    struct list ready_owners; /* those with ready QPs, next to run first */
    struct list stocked_srqs; /* those that got receives while senders were waiting */
    struct timers timers;
    struct numbers keys, qps, srqs;
    struct list owners;
    void *domains, *groups; /* tsearch() trees of shared XRC domains and multicast groups */
    uint64_t latest_epoch;
    uint32_t object_counts[SOFT_KIND_COUNT];
    uint32_t qp_count, attachment_count;
    uint8_t latest_key_tag;
};

/* The unit of fairness and of privacy: a user or a tenant, with any number of contexts. */
struct soft_owner {
    struct list ready_qps;
    struct list ready_link, link;
    uint64_t id;
    unsigned context_count;
};

struct soft_context {
    struct device_context base;
    struct soft_owner *owner;
    struct list objects[SOFT_KIND_COUNT];
    uint64_t fence; /* new completions wait for the accesses to its memory up to this position */
};

static inline struct soft_device *soft_device_of(const struct device_context *context)
{
    return container_of(context->device, struct soft_device, base);
}

static inline struct soft_owner *soft_owner_of(const struct device_context *context)
{
    return container_of(context, struct soft_context, base)->owner;
}

/* For when later completions promise that bytes have landed, or that none will any more. */
static inline void soft_fence_completions(struct device_context *context)
{
    if (context->copier)
        container_of(context, struct soft_context, base)->fence = context->copier->queue->submitted;
}

int soft_open_context(struct device *device, uint64_t owner, const struct device_host *host,
                      void *user, struct device_context **context, struct error *error);
/* Frees a context that holds no object. */
void soft_context_free(struct device_context *context);

/* Zeroed memory for an object. NULL means -ENOMEM, with `error` filled. */
void *soft_object_new(struct device_context *context, enum soft_kind kind, size_t size,
                      struct error *error);
void soft_object_free(struct device_context *context, enum soft_kind kind, void *object);
/* Any object of that kind, or NULL. */
void *soft_object_any(struct device_context *context, enum soft_kind kind);

void soft_raise_event(struct device_context *context, enum ibv_event_type type, void *user,
                      const char *reason);
