/* What a device's ports are doing. */
#pragma once

#include <verbsd.h>

struct ports {
    unsigned count;
    struct ibv_port_attr attr[UINT8_MAX]; /* Port 1 is first. */
};

/* Opens the device for a moment. Errors are as in verbsd.h, and leave `count` 0. */
int ports_query(struct verbsd *session, const char *device, struct ports *ports);
