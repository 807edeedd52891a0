/* Drives the data path from the loop: rounds while anything is hot, and sleep when nothing is. */
#pragma once

#include "daemon/device/device.h"

/* The callbacks for every context, whose `user` pointers are the daemon's objects. */
extern const struct device_host engine_host;

int engine_start(void);
void engine_stop(void);
/* Lets the devices act now on what was just posted, so that a request sees the effect. */
void engine_catch_up(void);
