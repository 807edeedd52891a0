/* Writes the host view: the daemon's devices, as /dev and /sys would show them. */
#pragma once

#include <stdbool.h>
#include <verbsd.h>

/* Makes `folder`. Warns if it fails. A device that cannot be queried is left out. */
bool run_view_write(struct verbsd *session, const char *folder);
