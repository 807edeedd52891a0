/* What sysfs says about a device: its present name, and the provider behind it. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

struct ibverbs_driver {
    const char *name;
    const char *unsupported; /* or NULL */
    unsigned mappings_per_context, mappings_per_queue;
    /* As in struct device_pd. */
    uint64_t largest_page;
    bool page_within_length;
    /* Follows the MR pointer of a bind even when the length is 0. */
    bool unbind_needs_mr;
    /* Flushes work posted in ERR only when moved to ERR again, and can enter ERR unannounced. */
    bool lazy_flush;
    /* Cannot destroy a QP that has a type 2 window bound, nor invalidate a free window. */
    bool mishandles_windows;
    /* Stops retrying earlier sends, for good, as soon as it sees a bad one. */
    bool errors_end_retries;
    /* Marks an invalidation with the kernel's flag, which is IBV_WC_IP_CSUM_OK to libibverbs. */
    bool kernel_invalidate_flag;
};

/* Writes the driver's name to `name`, even if it is not a known one. */
const struct ibverbs_driver *ibverbs_identify(const struct ibv_device *device, char *name,
                                              size_t size);
/*
 * libibverbs keeps the name and the sysfs path that a device had when it first saw it. This gives
 * a copy with those of today, to read from and never to give to libibverbs.
 */
struct ibv_device ibverbs_as_named_now(const struct ibv_device *device);
/* As ibv_query_pkey(), which reads from the old path. */
int ibverbs_read_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey);
