/* A software device as the daemon sees it: its attributes and its table of operations. */
#pragma once

#include "daemon/device/software/link.h"

/* For a zeroed device. The link then completes `port` and `gids`, and sets `base.cm`. */
void soft_device_init(struct soft_device *device, const struct soft_link *link, const char *name,
                      __be64 guid);
