/*
 * The library's mirror of the daemon's object graph. It exists so that a cascade also frees the
 * rings and descriptors on this side. All of it is under the connection's lock, but the queues.
 *
 * To add a kind: object_new(), object_use() for all whose end is its end too, object_create().
 */
#pragma once

#include "client/lib/connection/call.h"

/* The library's end of an event socket. Waiting threads hold it too, so that it is never closed
 * under them. */
struct event_source {
    int fd;
    atomic_uint holders;
};

/* Drops a hold on a struct event_source. */
void event_source_put(void *held);

/* With room for `max_uses`. NULL if memory ran out. */
struct object *object_new(enum kind kind, uint32_t max_uses);
/* Before object_create(). An `id` of 0 adds nothing. */
void object_use(struct object *object, uint64_t id);
/* For an object that is in no graph. Needs the lock if it has rings. Takes NULL. */
void object_free(struct verbsd *connection, struct object *object);
/* The same, for one that will not be created after all; it takes the lock. Gives `error`. */
int object_abort(struct verbsd *connection, struct object *object, int error);

/*
 * Sends the request that creates `call->object`, which may be NULL for want of memory. That joins
 * the graph, and `call->output` gets its public handle.
 */
int object_create(struct verbsd *connection, struct call *call, Verbsd__Request *request,
                  const struct submission *submission);
/* The same for the usual case: no descriptor, and one object that it uses. */
int object_create_under(struct verbsd *connection, enum kind kind, uint64_t owner,
                        Verbsd__Request *request, void *handle,
                        const struct submission *submission);
/* In a `finish`: takes `call->object` into the graph as `id`, or else fails the call. */
bool object_enter(struct verbsd *connection, struct call *call, uint64_t id);
/* Puts a use in the graph, if what it names is there. Needs the lock. */
void object_link(struct verbsd *connection, struct use *use);
/* Takes an object without dependants out of the graph and the table. Needs the lock. */
void object_remove(struct verbsd *connection, struct object *object);

/* Finds an object, of any kind with KIND_NONE. On success the connection is left locked. */
int object_lock(struct verbsd *connection, uint64_t id, enum kind kind, struct object **object);
/* The context that an object is on. Call it with no lock. */
int object_context(struct verbsd *connection, uint64_t id, enum kind kind, verbsd_context *context);
/*
 * Says why a handle that had no slot, or a dead ring or event socket, is no good: it is bad, it was
 * destroyed, its device went, or the daemon did. Call it with no lock.
 */
__attribute__((cold)) int object_fault(struct verbsd *connection, uint64_t id, enum kind kind);
