/*
 * The protocol itself, for programs of this tree that link libverbsd statically (the meson
 * dependency `libverbsd_internal`). Errors are as in verbsd.h.
 */
#pragma once

#include "proto/verbsd.pb-c.h"

#include <verbsd.h>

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

/* Sends a request with one end of a new event socket. Gives the other end, to close, or an error.
 */
int rpc_subscribe(struct verbsd *connection, Verbsd__Request *request);
/*
 * Waits up to `timeout_ms` (-1 for ever) for an event, to free with rpc_free_event(). Gives -EAGAIN
 * if none came, -EINTR on a signal, and -ENOTCONN at the end of the stream.
 */
int rpc_read_event(struct verbsd *connection, int fd, int timeout_ms, Verbsd__Event **event);
void rpc_free_event(Verbsd__Event *event);
