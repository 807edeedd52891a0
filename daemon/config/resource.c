#include "daemon/config/resource.h"

#include "daemon/config/settings.h"

#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)

static const struct {
    const char *name;
    uint64_t quota;
    uint64_t ceiling;
    bool is_bytes;
} resources[RESOURCE_COUNT] = {
    [RESOURCE_CONNECTIONS] = {"connections", 2048, 8192},
    [RESOURCE_CONTEXTS] = {"contexts", 4096, 16384},
    [RESOURCE_BUFFERS] = {"buffers", 8192, 32768},
    [RESOURCE_PDS] = {"pds", 16384, 65536},
    [RESOURCE_MRS] = {"mrs", 65536, 262144},
    [RESOURCE_MWS] = {"mws", 65536, 262144},
    [RESOURCE_CHANNELS] = {"channels", 2048, 8192},
    [RESOURCE_CQS] = {"cqs", 16384, 65536},
    [RESOURCE_XRCDS] = {"xrcds", 1024, 4096},
    [RESOURCE_AHS] = {"ahs", 8192, 32768},
    [RESOURCE_SRQS] = {"srqs", 4096, 16384},
    [RESOURCE_QPS] = {"qps", 16384, 65536},
    [RESOURCE_CM_CHANNELS] = {"cm_channels", 2048, 8192},
    [RESOURCE_CM_IDS] = {"cm_ids", 16384, 65536},
    [RESOURCE_MULTICAST_GROUPS] = {"multicast_groups", 1024, 4096},
    [RESOURCE_REGISTERED_BYTES] = {"registered_bytes", 16 * GIB, 64 * GIB, true},
    [RESOURCE_QUEUE_BYTES] = {"queue_bytes", 4 * GIB, 16 * GIB, true},
    /* The kernel allows a process 65,530 by default, and the daemon needs some itself. */
    [RESOURCE_MAPPINGS] = {"mappings", 16384, 60000},
    [RESOURCE_DESCRIPTORS] = {"descriptors", 16384, 65536},
    [RESOURCE_REPLY_BYTES] = {"reply_bytes", 16 * MIB, 256 * MIB, true},
};

const char *resource_name(enum resource resource)
{
    return resources[resource].name;
}

bool resource_is_bytes(enum resource resource)
{
    return resources[resource].is_bytes;
}

void limits_set_defaults(struct limits *quota, struct limits *ceilings)
{
    for (enum resource resource = 0; resource < RESOURCE_COUNT; resource++) {
        quota->of[resource] = resources[resource].quota;
        ceilings->of[resource] = resources[resource].ceiling;
    }
}
