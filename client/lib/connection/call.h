/* Making requests, blocking or submitted, and taking their results. */
#pragma once

#include "client/lib/connection/connection.h"

/* How a public call was made. NULL stands for a blocking one. */
struct submission {
    void *tag;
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
/* A blocking call whose result is all that is wanted. */
int call_plain(struct verbsd *connection, Verbsd__Request *request);
/* Returns once all that the daemon has done so far is known here. */
int call_synchronize(struct verbsd *connection);

/* The rest needs the connection's lock. */

/* Destroys an object that the program never saw, then frees `object`, which may be NULL. */
void call_discard(struct verbsd *connection, uint64_t id, struct object *object);
/* Frees every call of a connection that is being freed. */
void calls_abandon(struct verbsd *connection);
