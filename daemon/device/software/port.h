/* The one port, which the link describes; routes; and address handles. */
#pragma once

#include "daemon/device/software/context.h"

#define SOFT_PKEY_TABLE_LENGTH 1

struct soft_ah {
    struct device_ah base;
    struct device_pd *pd;
    struct ibv_ah_attr route;
};

SOFT_OPERATION(query_port);
SOFT_OPERATION(query_gid);
SOFT_OPERATION(query_pkey);
SOFT_OPERATION(create_ah);
SOFT_OPERATION(destroy_ah);

/* What the ports of all links have in common. */
struct ibv_port_attr soft_port_defaults(void);

/* `field` names the value in the refusal. */
int soft_check_port(const struct soft_device *device, const char *field, unsigned port,
                    struct error *error);
int soft_check_pkey_index(const struct soft_device *device, const char *field, unsigned index,
                          struct error *error);
/* Checks the local end of a route. As on any fabric, its destination need not exist. */
int soft_check_route(const struct soft_device *device, const struct ibv_ah_attr *route,
                     struct error *error);
