/* The thread that zeroes discarded pages (discard.h), in a process that cannot lock them all. */
#pragma once

#include <stdbool.h>

/* Whether watcher_start() has yet to be tried. */
bool watcher_is_untried(void);
/* Allocates, so not under store_lock. */
void watcher_start(void);
/* For a forked child, which has no such thread. */
void watcher_forget(void);
