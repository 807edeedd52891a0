/* What quotas count. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum resource {
    RESOURCE_CONNECTIONS,
    RESOURCE_CONTEXTS,
    RESOURCE_BUFFERS,
    RESOURCE_PDS,
    RESOURCE_MRS,
    RESOURCE_MWS,
    RESOURCE_CHANNELS,
    RESOURCE_CQS,
    RESOURCE_XRCDS,
    RESOURCE_AHS,
    RESOURCE_SRQS,
    RESOURCE_QPS,
    RESOURCE_CM_CHANNELS,
    RESOURCE_CM_IDS,
    RESOURCE_MULTICAST_GROUPS,
    RESOURCE_REGISTERED_BYTES,
    RESOURCE_QUEUE_BYTES,
    RESOURCE_MAPPINGS,
    RESOURCE_DESCRIPTORS,
    RESOURCE_REPLY_BYTES,
    RESOURCE_COUNT,
};

#define RESOURCE_UNLIMITED UINT64_MAX

struct limits {
    uint64_t of[RESOURCE_COUNT];
};

/* The configuration key, also used in refusals, JSON and metrics: "qps", "registered_bytes". */
const char *resource_name(enum resource resource);
bool resource_is_bytes(enum resource resource);
