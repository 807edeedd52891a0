#include "daemon/base/poller.h"

#include "util/macros.h"

#include <stdlib.h>

struct poller {
    uv_poll_t handle;
    poller_callback *callback;
    void *data;
    int events;
};

static void on_poll(uv_poll_t *handle, int status, int events)
{
    struct poller *poller = container_of(handle, struct poller, handle);

    if (status < 0) {
        poller->events = 0; /* libuv has stopped the handle */
        events = UV_READABLE | UV_WRITABLE;
    }
    poller->callback(poller->data, events);
}

struct poller *poller_new(int fd, poller_callback *callback, void *data)
{
    struct poller *poller = calloc(1, sizeof(*poller));

    if (!poller)
        return NULL;
    if (uv_poll_init(uv_default_loop(), &poller->handle, fd) < 0) {
        free(poller);
        return NULL;
    }
    poller->callback = callback;
    poller->data = data;
    return poller;
}

void poller_wait_for(struct poller *poller, int events)
{
    /* libuv makes two system calls for a start, even if nothing changed. */
    if (events == poller->events)
        return;
    poller->events = events;
    uv_poll_start(&poller->handle, events, on_poll);
}

static void on_close(uv_handle_t *handle)
{
    free(container_of(handle, struct poller, handle));
}

void poller_free(struct poller *poller)
{
    if (poller)
        uv_close((uv_handle_t *)&poller->handle, on_close);
}
