/* Event sockets. */
#pragma once

#include "client/lib/objects/object.h"

/* As object_create(), for an object whose request carries an event socket. */
int event_source_create(struct verbsd *connection, struct call *call, Verbsd__Request *request,
                        const struct submission *submission);

/*
 * Waits for the next event of an object that `take` accepts. That runs under the connection's lock,
 * and skips an event by returning false.
 */
int event_next(struct verbsd *connection, uint64_t id, enum kind kind, int timeout_ms,
               bool (*take)(struct verbsd *connection, const Verbsd__Event *event, void *result),
               void *result);

/* Answers a connection channel's announcement that was read. With no `output` it takes no event. */
int cm_channel_fetch(struct verbsd *connection, uint64_t channel, struct call *call);
/* 0 unless `id` is a connection id. */
uint64_t cm_channel_of(struct verbsd *connection, uint64_t id);
/* After an id has left with its events: keeps the channel readable only if one waits. Takes 0. */
void cm_channel_refresh(struct verbsd *connection, uint64_t channel);
