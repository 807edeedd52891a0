/*
 * Copies of shared pages for a forked child. The parent keeps the pages themselves, so its traffic
 * goes on undisturbed; the child starts without them, and moves the copies into their place.
 */
#pragma once

#include "client/compat/adopt/pages.h"

/* Before the fork. Spans come in address order. Unless they are taken, the child lacks them. */
int snapshot_add(struct span span);
int snapshot_take(void);

/* The first span in the snapshot that ends after `address`, or NULL. */
const struct span *snapshot_find(uint64_t address);

/* In the child. Returns 0 or a negative errno. */
int snapshot_install(void);

/* In both, last. */
void snapshot_finish(void);
