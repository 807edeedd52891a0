/* The one context for each device that all ids share, with its default PD. */
#pragma once

#include "client/compat/private.h"

struct device {
    struct ibv_context *context; /* never closed: programs keep it beyond their ids */
    struct ibv_pd *pd;           /* there while `users` is not 0 */
    unsigned users;
    uint8_t max_initiator_depth, max_responder_resources;
    struct device *next;
};

/* As ibv_get_device_list(), which reconnects if need be. With no daemon it fails with ENODEV. */
struct ibv_device **device_list(int *count);

/* These need the lock. A failure is a negative errno. */
int device_get(struct verbsd *verbsd, const char *name, struct device **device);
void device_put(struct device *device);
