/*
 * librdmacm opens a context on each device and, once the last device is gone, never closes it. A
 * driver that cannot disassociate, such as rxe, then holds up its own removal for ever. So the
 * daemon keeps a reference to each of these contexts, and cuts it off from the kernel when its
 * device goes.
 */
#pragma once

#include "daemon/base/error.h"

/* Slow. Has librdmacm open the host's devices now, which it would otherwise do on the loop. */
int rdmacm_hold_devices(struct error *error);
