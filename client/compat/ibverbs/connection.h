/* The process's one connection to the daemon, which its contexts share, and its messages. */
#pragma once

#include "client/compat/private.h"
#include "client/compat/remap/remap.h"
#include "util/list.h"

#include <stdatomic.h>

struct connection {
    struct verbsd *verbsd;
    atomic_size_t references;
    atomic_bool has_ranges; /* regions that are reached by address, now or once */
    struct list files;      /* the memfds that the daemon was given */
};

/* Connects if need be, and gives a reference. A failure is printed, once. */
int connection_get(struct connection **connection);
void connection_put(struct connection *connection);

/* Has the next connection_get() connect anew, since this connection's daemon is gone. */
void connection_retire(struct connection *connection);

/* Finds the daemon's name for an extent's memfd, which is sent on first use. */
int connection_share_file(struct connection *connection, const struct remap_extent *extent,
                          uint64_t *buffer_id);
