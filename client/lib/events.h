/* Event sockets. */
#pragma once

#include "client/lib/object.h"

/* The library's end. Waiting threads hold it too, so that it is never closed under them. */
struct event_source {
    int fd;
    atomic_uint holders;
};

/* As object_create(), for an object whose request carries an event socket. */
int event_source_create(struct verbsd *connection, struct call *call, Verbsd__Request *request,
                        const struct submission *submission);
/* Wakes the waiting threads, and lets go for the object. */
void event_source_close(struct verbsd *connection, struct event_source *source);
bool event_source_has_hung_up(const struct event_source *source);

/*
 * Waits for the next event of an object that `take` accepts. That runs under the connection's lock,
 * and skips an event by returning false.
 */
int event_next(struct verbsd *connection, uint64_t id, enum kind kind, int timeout_ms,
               bool (*take)(struct verbsd *connection, const Verbsd__Event *event, void *result),
               void *result);
