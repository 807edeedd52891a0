/* Shares the device's time: in turns between owners, and within an owner between its QPs. */
#pragma once

#include "daemon/device/device.h"

enum device_progress soft_progress(struct device *device, uint64_t now_ns, uint64_t *deadline_ns);
