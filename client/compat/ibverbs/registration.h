/* Lets the daemon reach a region's memory: by address if it can, else by moving the pages. */
#pragma once

#include "client/compat/ibverbs/object.h"

static inline bool is_software(struct ibv_context *context)
{
    return ibv_get_device_index(context->device) < 0;
}

/* For a wrapper that has its PD, range, iova and access. Returns as libverbsd does. */
int registration_make(struct mr *mr, verbsd_mr *handle);
/* Once the daemon's region is gone. */
void registration_release(struct mr *mr);
