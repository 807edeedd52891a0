/*
 * Notices the removal of a device that does not say so. rxe, for one, only deletes its device node,
 * and then holds up `rdma link delete` until every context is closed.
 */
#pragma once

#include "daemon/core/context.h"

/* For a context on a host device, before it is opened. Remove its `host_link` when it goes. */
void hotplug_follow(struct context *context);
/* Before librdmacm is used. */
void hotplug_follow_rdmacm(void);
