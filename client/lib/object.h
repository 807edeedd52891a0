/*
 * The library's mirror of the daemon's object graph. It exists so that a cascade also frees the
 * rings and descriptors on this side. All of it is under the connection's lock, but the queues.
 *
 * To add a kind: object_new(), object_use() for all whose end is its end too, object_create().
 */
#pragma once

#include "client/lib/file.h"
#include "client/lib/queue.h"

/* A window's second use is the MR that it was last asked to bind to, if any. */
#define WINDOW_BINDING 1

/* An edge from a dependant to what it depends on. */
struct use {
    struct list link; /* in the `dependants` of the object `id` */
    struct object *user;
    uint64_t id;
};

/* The way out that verbsd_prepare_qp() chose. */
struct route {
    uint32_t psn, gid_index;
    uint8_t port, mtu, responder_depth, initiator_depth;
    bool is_global;
};

/* The QPs whose completions are about to be dropped from a CQ. */
struct cq_purge {
    struct object *cq;
    uint32_t *numbers;
    size_t count, capacity;
    struct list link;
};

/* What only QPs, SRQs and CQs have. */
struct queues {
    struct queue sides[SIDE_COUNT];
    union {
        struct {
            struct ibv_qp_cap cap;
            uint32_t number;
            struct route route;
        } qp;
        struct {
            uint32_t empty_polls; /* in a row; under the slot's lock, as is `resizing` */
            bool resizing, has_channel;
            uint32_t unacknowledged;
            struct cq_purge purge;
        } cq;
    };
};

struct object {
    uint64_t id;
    enum kind kind;
    uint32_t type; /* of a QP or a window */
    uint64_t context_id;
    void *user_data;
    struct list dependants;
    struct object *next_displaced;
    struct queues *queues;
    struct event_source *events;
    struct file_identity file; /* of a buffer from verbsd_share_buffer() */
    uint32_t use_count;
    struct use uses[];
};

static inline bool object_has_queues(const struct object *object)
{
    return object->queues != NULL;
}

/* With room for `max_uses`. NULL if memory ran out. */
struct object *object_new(enum kind kind, uint32_t max_uses);
/* Before object_create(). An `id` of 0 adds nothing. */
void object_use(struct object *object, uint64_t id);
/* For an object that is in no graph. Needs the lock if it has rings. Takes NULL. */
void object_free(struct verbsd *connection, struct object *object);
/* The same, for one that will not be created after all; it takes the lock. Gives `error`. */
int object_give_up(struct verbsd *connection, struct object *object, int error);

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
/*
 * Says why a handle that had no slot, or a dead ring or event socket, is no good: it is bad, it was
 * destroyed, its device went, or the daemon did. Call it with no lock.
 */
__attribute__((cold)) int object_fault(struct verbsd *connection, uint64_t id, enum kind kind);

/* Frees every object of a connection that is being freed. */
void objects_abandon(struct verbsd *connection);
