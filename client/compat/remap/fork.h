/* Gives a forked child private copies of the shared pages, and keeps the parent's shared. */
#pragma once

#include <stdbool.h>

bool fork_handlers_installed(void);

/*
 * While one thread forks, the others work on private copies of some shared pages. This makes the
 * program and the daemon agree on those again; at any other time it costs one load. Call it before
 * posting any work request, and after taking completions, before the program sees them.
 */
void fork_synchronize(void);

/*
 * From now on, a forked child gets no copy of the pages that a region fills. RDMAV_FORK_SAFE or
 * IBV_FORK_SAFE in the environment has the same effect.
 */
void fork_skip_copies(void);
