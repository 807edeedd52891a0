/*
 * The socket. Sending never blocks. Whichever waiting thread comes first receives for all, so
 * replies are being read whenever anyone waits to send.
 */
#pragma once

#include "client/lib/call.h"

/* These need the connection's lock. */

/* Sends as much as the socket takes. */
void transport_flush(struct verbsd *connection);
/* Sends, and answers calls, until `is_done`, the deadline or the end. Drops the lock meanwhile. */
void transport_wait(struct verbsd *connection, bool (*is_done)(const void *subject),
                    const void *subject, uint64_t deadline);
/* Ends the connection. Calls in flight fail with `error` and "verbsd at <path> <format>". */
__attribute__((format(printf, 3, 4))) void transport_end(struct verbsd *connection, int error,
                                                         const char *format, ...);

/* These take it themselves. */

/* Ends the connection if the daemon has hung up. */
void transport_look(struct verbsd *connection);

/* The same, but seldom enough for the data path. */
static inline void transport_glance(struct verbsd *connection)
{
    struct timespec now;
    uint64_t now_ns;

    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    now_ns = (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
    if (now_ns < atomic_load_explicit(&connection->next_look_ns, memory_order_relaxed))
        return;
    atomic_store_explicit(&connection->next_look_ns, now_ns + WAIT_LOOK_INTERVAL_NS,
                          memory_order_relaxed);
    transport_look(connection);
}

/* As connection_check(), for calls that would not otherwise notice that the daemon is gone. */
static inline int transport_check(struct verbsd *connection)
{
    int error = connection_check(connection);

    if (error)
        return error;
    transport_glance(connection);
    return connection_check(connection);
}
