/*
 * The log: journal entries under systemd, plain lines on standard error otherwise. A thread does
 * the writing, so a stalled reader costs lines and never stalls the loop.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <syslog.h>

/* The journal fields of a line about a client. */
struct log_subject {
    uint64_t client;
    pid_t pid;
    uid_t uid;
    uint64_t object; /* a handle, or 0 */
};

/* A token bucket; full when zeroed. */
struct log_limit {
    uint64_t full_at_ns;
    uint64_t suppressed;
};

int log_start(void);
/* Waits up to a second for queued lines to be written. */
void log_stop(void);

/* $VERBSD_LOG_LEVEL, if set, overrides `level`. */
void log_set_level(int level);
bool log_enabled(int level);

/* `subject` may be NULL. Bytes that are not printable are escaped. */
void log_write(int level, const struct log_subject *subject, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Whether one more line fits in `burst` lines, refilled at `per_second`. Counts those that do not.
 */
bool log_limit_allows(struct log_limit *limit, unsigned burst, unsigned per_second);
