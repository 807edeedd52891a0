/* A device's folder in sysfs, in the formats of Linux. */
#pragma once

#include "client/cli/file_tree.h"

#include <stdbool.h>
#include <verbsd.h>

/* Whether `folder`, on the host, is that of the device with this GUID. */
bool sysfs_has_guid(const char *folder, __be64 guid);
/* Writes `folder` from the daemon's answers. Fails if the device cannot be opened or queried. */
bool sysfs_write_device(struct file_tree *tree, const char *folder, struct verbsd *session,
                        const struct verbsd_device *device);
