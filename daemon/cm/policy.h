/* Which addresses, ports and routes a client may use. */
#pragma once

#include "daemon/core/client.h"
#include "proto/cm.h"

#define CM_FIRST_UNPRIVILEGED_PORT 1024
/* How many of a tenant's ports one bind tries. */
#define CM_MAX_PORT_CHOICES 1024

/* Where a bind on the network may go. It is a copy, since a reload may come while a worker has it.
 */
struct cm_allowance {
    union cm_address address;
    uint16_t ports[CM_MAX_PORT_CHOICES];
    size_t port_count;
};

int cm_policy_check_privilege(const struct client *client, uint16_t port, struct error *error);
/* Whether it may use a device that is on the network at all. */
int cm_policy_check_network(const struct client *client, struct error *error);
int cm_policy_allow_bind(const struct client *client, const union cm_address *wanted,
                         struct cm_allowance *allowance, struct error *error);
int cm_policy_check_tos(const struct client *client, uint8_t tos, struct error *error);
/* A constant that says why it may not use this device or partition, or NULL. */
const char *cm_policy_check_route(const struct client *client, const struct cm_route *route);
