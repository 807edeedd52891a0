#include "daemon/config/resource.h"

#include "daemon/config/settings.h"

#define MIB (UINT64_C(1) << 20)
#define GIB (UINT64_C(1) << 30)

#define KIND_LIMITS(KIND, name, label, on_device, order, quota)                                    \
    [KIND_##KIND] = {name "s", quota, UINT64_C(4) * (quota)},

static const struct {
    const char *name;
    uint64_t quota;
    uint64_t ceiling;
    bool is_bytes;
} resources[RESOURCE_COUNT] = {
    [RESOURCE_CONNECTIONS] = {"connections", 2048, 8192},
    [RESOURCE_MULTICAST_GROUPS] = {"multicast_groups", 1024, 4096},
    [RESOURCE_REGISTERED_BYTES] = {"registered_bytes", 16 * GIB, 64 * GIB, true},
    [RESOURCE_QUEUE_BYTES] = {"queue_bytes", 4 * GIB, 16 * GIB, true},
    /* The kernel allows a process 65,530 by default, and the daemon needs some itself. */
    [RESOURCE_MAPPINGS] = {"mappings", 16384, 60000},
    [RESOURCE_DESCRIPTORS] = {"descriptors", 16384, 65536},
    [RESOURCE_REPLY_BYTES] = {"reply_bytes", 16 * MIB, 256 * MIB, true},
    KINDS(KIND_LIMITS)};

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
