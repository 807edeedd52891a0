/* What quotas count. */
#pragma once

#include "proto/handle.h"
#include <stdbool.h>
#include <stdint.h>

#define RESOURCE_OF_KIND(KIND, ...) RESOURCE_##KIND##S = KIND_##KIND,

enum resource {
    RESOURCE_CONNECTIONS,
    KINDS(RESOURCE_OF_KIND) /* RESOURCE_QPS and the like, each with the value of its kind */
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
