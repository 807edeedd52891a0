/* Finds the host's address and network interface that a RoCE device stands on. */
#pragma once

#include "daemon/base/error.h"

#include <infiniband/verbs.h>

struct roce_interface {
    union ibv_gid address;
    __be64 guid; /* made from the address */
    unsigned index;
    enum ibv_mtu mtu; /* the largest that fits in the interface's */
};

/* `text` is an IP address of the host, or the name of an interface, which gives its first. */
int roce_find_interface(const char *text, struct roce_interface *interface, struct error *error);
