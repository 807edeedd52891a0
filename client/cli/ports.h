/* What a device's ports are doing. */
#pragma once

#include "client/cli/output.h"

#include <verbsd.h>

struct ports {
    unsigned count;
    struct ibv_port_attr attr[UINT8_MAX]; /* Port 1 is first. */
};

/* Opens the device for a moment. Errors are as in verbsd.h, and leave `count` 0. */
int ports_query(struct verbsd *session, const char *device, struct ports *ports);

const char *port_link_name(const struct ibv_port_attr *port);
/* `guid` is in the host's byte order. */
struct word guid_word(uint64_t guid);
