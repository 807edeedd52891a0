/*
 * MADV_DONTNEED leaves the contents of shared pages as they are, though callers count on zeros. So
 * the kernel must either refuse it, which it does for locked pages, or report it to a userfaultfd.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define DISCARD_WAIVER "VERBSD_ALLOW_UNLOCKED"

/* Whether that much more can be locked, and still leave half of the limit to the program. */
bool discard_can_lock(uint64_t length);

/* Has discards of a mapping of the store refused or reported. Returns false if neither works. */
bool discard_guard(uint64_t address, uint64_t length);

/* Starts and stops the reports alone. A discard or mremap() then waits until it is handled. */
bool discard_watch(uint64_t address, uint64_t length);
void discard_unwatch(uint64_t address, uint64_t length);

/* Opens the userfaultfd, if that is allowed. Someone must then wait for reports and handle them. */
bool discard_open_reports(void);
void discard_close_reports(void);
/* Returns false once the program has closed the descriptor. */
bool discard_await_report(void);

/*
 * Zeroes the pages of every reported discard. Taking a report lets its system call finish, so no
 * thread may be able to return from the kernel meanwhile.
 */
void discard_handle_reports(void);
