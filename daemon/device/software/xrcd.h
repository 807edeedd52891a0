/* XRC domains. One is shared by all who open the same file, and lives until the last closes it. */
#pragma once

#include "daemon/device/software/context.h"

struct soft_xrcd {
    struct device_xrcd base;
    struct soft_domain *domain;
};

SOFT_OPERATION(open_xrcd);
SOFT_OPERATION(close_xrcd);

static inline const struct soft_domain *soft_domain_of(const struct device_xrcd *xrcd)
{
    return container_of(xrcd, struct soft_xrcd, base)->domain;
}
