/* What all ids share: the library's one lock, and a context and default PD for each device. */
#pragma once

#include "client/compat/private.h"

struct device {
    struct ibv_context *context; /* never closed: programs keep it beyond their ids */
    struct ibv_pd *pd;           /* there while `users` is not 0 */
    unsigned users;
    uint8_t max_initiator_depth, max_responder_resources;
    struct device *next;
};

/* A thread that holds the lock cannot be cancelled. */
void cm_lock(void);
void cm_unlock(void);
/* With the lock held: a wait lets go of it until some other thread has called the wake. */
void cm_wait(void);
void cm_wake(void);

/* As ibv_get_device_list(), which reconnects if need be. With no daemon it fails with ENODEV. */
struct ibv_device **device_list(int *count);

/* These need the lock. A failure is a negative errno. */
int device_get(struct verbsd *verbsd, const char *name, struct device **device);
void device_put(struct device *device);
