/*
 * MADV_DONTNEED leaves the contents of shared pages as they are, though callers count on zeros. So
 * the kernel must either refuse it, which it does for locked pages, or report it to a userfaultfd.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define DISCARD_WAIVER "VERBSD_ALLOW_UNLOCKED"

/* Has discards of a mapping of the store refused or reported. Returns false if neither works. */
bool discard_guard(uint64_t address, uint64_t length);

/* Starts and stops the reports alone. A discard or mremap() then waits until it is handled. */
bool discard_watch(uint64_t address, uint64_t length);
void discard_unwatch(uint64_t address, uint64_t length);

/*
 * The watcher is the thread that zeroes reported pages, in a process that cannot lock them all.
 * Starting it allocates, so that is not done under store_lock. A forked child forgets it.
 */
bool discard_needs_watcher(uint64_t more_bytes);
void discard_start_watcher(void);
void discard_forget_watcher(void);
