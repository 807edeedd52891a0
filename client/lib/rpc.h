/*
 * The protocol itself, for the library and for programs of this tree that link it statically (the
 * meson dependency `libverbsd_internal`). Errors are as in verbsd.h.
 */
#pragma once

#include "proto/verbsd.pb-c.h"

#include <verbsd.h>

/* A request, until the end of the block: REQUEST(ALLOC_PD, alloc_pd, TARGET(id)). */
#define REQUEST(CASE, field, body)                                                                 \
    (&(Verbsd__Request){.base = PROTOBUF_C_MESSAGE_INIT(&verbsd__request__descriptor),             \
                        .body_case = VERBSD__REQUEST__BODY_##CASE,                                 \
                        .field = (body)})
/* The same for a body whose type is named as its field is. The rest initializes it. */
#define REQUEST_WITH(CASE, field, ...)                                                             \
    REQUEST(CASE, field,                                                                           \
            (&(__typeof__(*((Verbsd__Request *)NULL)->field)){                                     \
                .base = PROTOBUF_C_MESSAGE_INIT(&verbsd__##field##__descriptor), __VA_ARGS__}))
#define TARGET(id)                                                                                 \
    (&(Verbsd__Target){.base = PROTOBUF_C_MESSAGE_INIT(&verbsd__target__descriptor),               \
                       .handle = (id)})
#define EMPTY() (&(Verbsd__Empty)VERBSD__EMPTY__INIT)

/*
 * Sends a request and waits for its reply. It sets the request's `id` and `has_descriptor`;
 * `descriptor` stays the caller's, and is -1 for none. Only on success is *reply set, unless
 * `reply` is NULL; free it with rpc_free_reply(). The library knows nothing of objects made this
 * way.
 */
int rpc_call(struct verbsd *connection, Verbsd__Request *request, int descriptor,
             Verbsd__Reply **reply);
void rpc_free_reply(Verbsd__Reply *reply);

/* The connection's number in the daemon's lists. */
uint64_t rpc_client_id(const struct verbsd *connection);

/* Sends a request with one end of a new event socket. Gives the other, to close, or an error. */
int rpc_subscribe(struct verbsd *connection, Verbsd__Request *request);
/*
 * Waits up to `timeout_ms` (-1 for ever) for an event, to free with rpc_free_event(). Gives -EAGAIN
 * if none came, -EINTR on a signal, and -ENOTCONN at the end of the stream.
 */
int rpc_read_event(struct verbsd *connection, int fd, int timeout_ms, Verbsd__Event **event);
void rpc_free_event(Verbsd__Event *event);
