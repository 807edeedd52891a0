/* libibverbs keeps the name and the sysfs path that a device had when it first saw it. */
#pragma once

#include <infiniband/verbs.h>

/* A copy with those of today, to read from and never to give to libibverbs. Reads sysfs. */
struct ibv_device ibverbs_as_named_now(const struct ibv_device *device);
/* As ibv_query_pkey(), which reads from the old path. */
int ibverbs_read_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey);
