#include "daemon/device/software/cm_ports.h"

#include <search.h>
#include <stdlib.h>

#define FIRST_EPHEMERAL_PORT 32768
#define EPHEMERAL_PORTS 28232
/* Bounds the time of a bind. */
#define MAX_CLAIMS_PER_PORT 1024

struct soft_port {
    const struct device *device;
    const void *realm;
    enum rdma_port_space space;
    uint16_t number;
    unsigned claim_count;
    struct list claims;
};

static void *ports;

static int compare_ports(const void *left, const void *right)
{
    const struct soft_port *a = left, *b = right;

    if (a->device != b->device)
        return (uintptr_t)a->device < (uintptr_t)b->device ? -1 : 1;
    if (a->realm != b->realm)
        return (uintptr_t)a->realm < (uintptr_t)b->realm ? -1 : 1;
    return a->space != b->space ? (int)a->space - (int)b->space : a->number - b->number;
}

static struct soft_port *find_port(const struct soft_claim *claim, uint16_t number)
{
    struct soft_port key = {claim->device, claim->realm, claim->space, number};
    struct soft_port **found = tfind(&key, &ports, compare_ports);

    return found ? *found : NULL;
}

static struct soft_port *add_port(const struct soft_claim *claim, uint16_t number)
{
    struct soft_port *port = malloc(sizeof(*port));

    if (!port)
        return NULL;
    *port = (struct soft_port){claim->device, claim->realm, claim->space, number};
    list_init(&port->claims);
    if (tsearch(port, &ports, compare_ports))
        return port;
    free(port);
    return NULL;
}

/* 0 if all are taken. */
static uint16_t find_free_number(const struct soft_claim *claim)
{
    static unsigned turn;

    for (unsigned tried = 0; tried < EPHEMERAL_PORTS; tried++) {
        turn = (turn + 1) % EPHEMERAL_PORTS;
        if (!find_port(claim, FIRST_EPHEMERAL_PORT + turn))
            return FIRST_EPHEMERAL_PORT + turn;
    }
    return 0;
}

static bool keeps_to_family(const struct soft_claim *claim)
{
    return claim->has_family_only ? claim->family_only : claim->address.any.sa_family == AF_INET;
}

static bool collide(const struct soft_claim *a, const struct soft_claim *b)
{
    if (a->reuses_address && b->reuses_address && !a->listens && !b->listens)
        return false;
    if (a->address.any.sa_family != b->address.any.sa_family && keeps_to_family(a) &&
        keeps_to_family(b))
        return false;
    return cm_address_is_wildcard(&a->address) || cm_address_is_wildcard(&b->address) ||
           cm_address_equals(&a->address, &b->address);
}

static int check_sharing(const struct soft_claim *claim, struct soft_port *port,
                         struct error *error)
{
    char text[CM_ADDRESS_TEXT_SIZE];

    list_for_each (other, &port->claims, struct soft_claim, link)
        if (other != claim && collide(claim, other))
            return refuse(error, EADDRINUSE, "%s is in use on %s",
                          cm_address_format(&claim->address, text), claim->device->name);
    return 0;
}

int soft_claim_bind(struct soft_claim *claim, const union cm_address *address, struct error *error)
{
    uint16_t number = cm_address_port(address);
    struct soft_port *port;

    if (!number && !(number = find_free_number(claim)))
        return refuse(error, EADDRNOTAVAIL, "all %d ephemeral ports of %s are in use",
                      EPHEMERAL_PORTS, claim->device->name);
    claim->address = *address;
    cm_address_set_port(&claim->address, number);
    port = find_port(claim, number);
    if (port && check_sharing(claim, port, error) < 0)
        return -EADDRINUSE;
    if (port && port->claim_count == MAX_CLAIMS_PER_PORT)
        return refuse(error, EADDRINUSE, "port %u of %s is shared by %d ids, which is the limit",
                      number, claim->device->name, MAX_CLAIMS_PER_PORT);
    if (!port && !(port = add_port(claim, number)))
        return refuse_no_memory(error);
    claim->port = port;
    port->claim_count++;
    list_append(&port->claims, &claim->link);
    return 0;
}

int soft_claim_listen(struct soft_claim *claim, struct error *error)
{
    int result;

    claim->listens = true;
    result = check_sharing(claim, claim->port, error);
    claim->listens = result == 0;
    return result;
}

void soft_claim_release(struct soft_claim *claim)
{
    struct soft_port *port = claim->port;

    list_remove(&claim->link);
    claim->port = NULL;
    if (!port || --port->claim_count)
        return;
    tdelete(port, &ports, compare_ports);
    free(port);
}

static bool hears(const struct soft_claim *claim, const union cm_address *destination)
{
    if (!cm_address_is_wildcard(&claim->address))
        return cm_address_equals(&claim->address, destination);
    return claim->address.any.sa_family == destination->any.sa_family || !keeps_to_family(claim);
}

struct soft_claim *soft_find_listener(const struct soft_claim *caller,
                                      const union cm_address *destination)
{
    struct soft_port *port = find_port(caller, cm_address_port(destination));

    if (!port)
        return NULL;
    list_for_each (claim, &port->claims, struct soft_claim, link)
        if (claim->listens && hears(claim, destination))
            return claim;
    return NULL;
}
