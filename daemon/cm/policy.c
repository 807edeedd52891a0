#include "daemon/cm/policy.h"

#include "daemon/core/settings.h"

#include <linux/capability.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define UID_MAP_BYTES 256

/* Capabilities that a process has in a user namespace of its own do not count. */
static bool can_bind_service(pid_t pid)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, pid};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    char own_map[UID_MAP_BYTES], map[UID_MAP_BYTES];

    return pid > 0 && syscall(SYS_capget, &header, sets) == 0 &&
           (sets[0].effective & CAP_TO_MASK(CAP_NET_BIND_SERVICE)) &&
           read_process_file(getpid(), "uid_map", own_map, sizeof(own_map)) > 0 &&
           read_process_file(pid, "uid_map", map, sizeof(map)) > 0 && strcmp(own_map, map) == 0;
}

int cm_policy_check_privilege(const struct client *client, uint16_t port, struct error *error)
{
    if (!port || port >= CM_FIRST_UNPRIVILEGED_PORT)
        return 0;
    /* The pid may by now be another program's; the uid is the one that connected. */
    if (client->identity.uid == 0 && client->shares_network && can_bind_service(client->pid))
        return 0;
    return refuse(error, EACCES,
                  "port %u is privileged: below %d, binding needs root with CAP_NET_BIND_SERVICE "
                  "in the daemon's namespaces",
                  port, CM_FIRST_UNPRIVILEGED_PORT);
}

int cm_policy_check_network(const struct client *client, struct error *error)
{
    const struct identity *who = &client->identity;

    if (client->shares_network || (config_tenant_address(settings(), who, 0) &&
                                   config_restricts(settings(), who, FABRIC_PORT)))
        return 0;
    return refuse(error, EACCES,
                  "this client is outside the daemon's network namespace, so it needs a tenant "
                  "that has been given addresses and ports");
}

static bool parse_address(const char *text, union cm_address *address)
{
    bool is_v4 = !strchr(text, ':');

    memset(address, 0, sizeof(*address));
    address->any.sa_family = is_v4 ? AF_INET : AF_INET6;
    return inet_pton(address->any.sa_family, text,
                     is_v4 ? (void *)&address->v4.sin_addr : &address->v6.sin6_addr) == 1;
}

/* For a tenant that has addresses, the wildcard stands for its first one of that family. */
static int choose_address(const struct identity *who, const union cm_address *wanted,
                          union cm_address *chosen, struct error *error)
{
    char text[CM_ADDRESS_TEXT_SIZE];
    union cm_address given;
    const char *listed;
    size_t index = 0;

    *chosen = *wanted;
    while ((listed = config_tenant_address(settings(), who, index++))) {
        if (!parse_address(listed, &given) || given.any.sa_family != wanted->any.sa_family)
            continue;
        if (cm_address_is_wildcard(wanted))
            *chosen = given;
        if (cm_address_equals(&given, chosen))
            return 0;
    }
    if (index == 1)
        return 0;
    return refuse(error, EACCES, "%s is not among the addresses of tenant %s",
                  cm_address_format(wanted, text), who->tenant);
}

int cm_policy_allow_bind(const struct client *client, const union cm_address *wanted,
                         struct cm_allowance *allowance, struct error *error)
{
    const struct identity *who = &client->identity;
    uint16_t port = cm_address_port(wanted);
    int result = choose_address(who, wanted, &allowance->address, error);

    allowance->ports[0] = port;
    allowance->port_count = 1;
    if (result < 0 || !config_restricts(settings(), who, FABRIC_PORT))
        return result;
    if (port && config_allows(settings(), who, FABRIC_PORT, port))
        return 0;
    if (port)
        return refuse(error, EACCES, "port %u is not among the ports of tenant %s", port,
                      who->tenant);
    allowance->port_count =
        config_pick_ports(settings(), who, CM_FIRST_UNPRIVILEGED_PORT, monotonic_ns(),
                          allowance->ports, CM_MAX_PORT_CHOICES);
    if (!allowance->port_count)
        return refuse(error, EADDRNOTAVAIL, "tenant %s has no unprivileged port", who->tenant);
    return 0;
}

int cm_policy_check_tos(const struct client *client, uint8_t tos, struct error *error)
{
    if (config_allows(settings(), &client->identity, FABRIC_TRAFFIC_CLASS, tos))
        return 0;
    return refuse(error, EACCES, "type of service %u is not among the traffic_classes of tenant %s",
                  tos, client->identity.tenant);
}

const char *cm_policy_check_route(const struct client *client, const struct cm_route *route)
{
    if (!config_allows_device(settings(), &client->identity, route->device))
        return "the address leads to a device that this client may not use";
    if (!config_allows(settings(), &client->identity, FABRIC_PKEY, ntohs(route->path.pkey)))
        return "the address leads to a P_Key that is not among the tenant's pkeys";
    return NULL;
}
