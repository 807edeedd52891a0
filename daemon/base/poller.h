/* A libuv poll handle that can be freed at once, from its own callback too. */
#pragma once

#include <uv.h>

struct poller;

/* `events` is UV_READABLE and UV_WRITABLE. An error on the descriptor shows as both. */
typedef void poller_callback(void *data, int events);

/* It starts out waiting for nothing. NULL if it could not be made. */
struct poller *poller_new(int fd, poller_callback *callback, void *data);
void poller_wait_for(struct poller *poller, int events);
/* The descriptor may be closed afterwards. Takes NULL. */
void poller_free(struct poller *poller);
