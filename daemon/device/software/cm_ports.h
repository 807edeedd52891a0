/* Who holds which of a software device's rdma_cm ports. They are shared by the kernel's rules. */
#pragma once

#include "daemon/device/cm.h"
#include "daemon/device/device.h"
#include "util/list.h"

struct soft_port;

/* One socket's hold on a port. */
struct soft_claim {
    const struct device *device;
    const void *realm;
    enum rdma_port_space space;
    union cm_address address;
    bool reuses_address;
    /* Unless it is set, IPv4 keeps to itself and IPv6 does not. */
    bool has_family_only, family_only;
    bool listens;

    struct soft_port *port;
    struct list link;
};

int soft_claim_bind(struct soft_claim *claim, const union cm_address *address, struct error *error);
/* A listener shares its address with nobody. */
int soft_claim_listen(struct soft_claim *claim, struct error *error);
/* Also for a claim that holds nothing. */
void soft_claim_release(struct soft_claim *claim);
/* Who would get a request from `caller` to `destination`, or NULL. */
struct soft_claim *soft_find_listener(const struct soft_claim *caller,
                                      const union cm_address *destination);
