/* A request, from when it is queued until its caller has the result. */
#pragma once

#include "client/lib/connection.h"
#include "proto/verbsd.pb-c.h"

#include <verbsd.h>

/* A request whose body is `value`: REQUEST(ALLOC_PD, alloc_pd, &target). */
#define REQUEST(CASE, field, value)                                                                \
    {                                                                                              \
        .base = PROTOBUF_C_MESSAGE_INIT(&verbsd__request__descriptor),                             \
        .body_case = VERBSD__REQUEST__BODY_##CASE, .field = (value)                                \
    }
#define TARGET(id)                                                                                 \
    (&(Verbsd__Target){.base = PROTOBUF_C_MESSAGE_INIT(&verbsd__target__descriptor),               \
                       .handle = (id)})
#define EMPTY() (&(Verbsd__Empty)VERBSD__EMPTY__INIT)

enum call_mode {
    CALL_BLOCKING,
    CALL_SUBMITTED, /* verbsd_complete() gives its result */
    CALL_DETACHED,  /* nobody wants its result */
};

/* How a public call was made. NULL stands for a blocking one. */
struct submission {
    void *tag;
};

struct call {
    /* Set by the caller. All may be left 0. */

    /*
     * Runs once for a call that was queued, under the connection's lock and in the daemon's order.
     * `result` is set by then, and `reply` unless the connection ended.
     */
    void (*finish)(struct verbsd *connection, struct call *call);
    Verbsd__Reply__BodyCase expected; /* a success without this body becomes -EPROTO */
    bool has_descriptor, owns_descriptor;
    int descriptor;
    struct object
        *object; /* one that is being made; freed with the call unless `finish` takes it */
    uint64_t target;
    void *output; /* gets `value_size` bytes of `value`, with the result */

    /* The outcome. */
    int result;
    const char *reason;
    Verbsd__Reply *reply;
    uint64_t value[2];
    size_t value_size;

    enum call_mode mode;
    bool done;
    void *tag;
    uint64_t id;
    uint64_t position; /* of its frame in the stream */
    struct list link, attachment_link;
};

/*
 * Gives the call's result, or for a submission 0 once it is queued. Whatever happens, it takes over
 * what the call owns.
 */
int call_run(struct verbsd *connection, struct call *call, Verbsd__Request *request,
             const struct submission *submission);
/* A blocking call whose reply has the `expected` body. Free that with rpc_free_reply(). */
int call_for_reply(struct verbsd *connection, Verbsd__Request *request,
                   Verbsd__Reply__BodyCase expected, Verbsd__Reply **reply);
/* Returns once all that the daemon has done so far is known here. */
int call_synchronize(struct verbsd *connection);

/* The rest needs the connection's lock. */

/* A `finish` for an object that the program never sees: `output` gets its handle. */
void call_keep_handle(struct verbsd *connection, struct call *call);
/* Destroys an object that the program never saw, then frees `object`, which may be NULL. */
void call_discard(struct verbsd *connection, uint64_t id, struct object *object);
/* Settles the oldest call. It takes over `reply`. */
void call_answer(struct verbsd *connection, struct call *call, Verbsd__Reply *reply);
void call_fail(struct verbsd *connection, struct call *call, int error);
/* Says that the call's descriptor is sent, or never will be. */
void call_detach(struct call *call);
/* Hands the outcome to the calling thread, frees what the call owns, and gives its result. */
int call_deliver(struct verbsd *connection, struct call *call);
/* Frees every call of a connection that is being freed. */
void calls_abandon(struct verbsd *connection);

static inline int reply_errno(const Verbsd__Reply *reply)
{
    return reply->error < 4096 ? (int)reply->error : EPROTO;
}
