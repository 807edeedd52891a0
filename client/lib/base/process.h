/* What belongs to the process as a whole, and what fork() does to it. */
#pragma once

#include "util/list.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* A connection's socket. A forked child closes it, so that it ends when its maker does. */
struct process_socket {
    int fd;
    uint64_t token;
    const _Atomic uint64_t *current_token; /* in a page that fork() wipes */
    struct list link;
};

int process_socket_open(struct process_socket *socket);
void process_socket_close(struct process_socket *socket);

static inline bool process_socket_is_inherited(const struct process_socket *socket)
{
    return atomic_load_explicit(socket->current_token, memory_order_relaxed) != socket->token;
}

/*
 * Takes what a call that makes a descriptor returned, and moves it above 2. In the place of a
 * closed standard stream it would get what the program prints. Gives -1 with errno set, as that
 * call does.
 */
int process_avoid_standard_streams(int fd);

/* Guards process-wide state. It is held across fork(), and never while blocking. */
void process_lock(void);
void process_unlock(void);
