/* What devices tell the daemon, and how that reaches clients. */
#pragma once

#include "daemon/device/device.h"

/* The callbacks for every context, whose `user` pointers are the daemon's objects. */
extern const struct device_callbacks device_event_callbacks;

/* Some events must follow completions, which a callback may not poll for. This sends them. */
void device_events_send_held(void);
