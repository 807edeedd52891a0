/*
 * A connection's state.
 *
 * Locks, outermost first: `arenas.growing`, `lock`, a slot's lock, `kick_lock`. Only the first is
 * held while blocking, and posting and polling take only the last two.
 */
#pragma once

#include "client/lib/arena.h"
#include "client/lib/error.h"
#include "client/lib/process.h"
#include "client/lib/table.h"
#include "proto/frame.h"

#include <pthread.h>
#include <sys/un.h>
#include <verbsd_options.h>

#define NO_DEADLINE UINT64_MAX

struct stall {
    atomic_bool told;
    _Atomic uint64_t period_end_ns;
    /* Under the connection's lock. */
    _Atomic uint64_t *probe; /* a slot of the wake page that the daemon has to clear, or NULL */
    unsigned silent_periods;
};

struct verbsd {
    /* Read without `lock`. */
    struct process_socket socket;
    atomic_bool ended, shares_address_space;
    _Atomic uint64_t next_look_ns;
    _Atomic int timeout_ms;
    _Atomic uint8_t traffic_class;    /* the last that verbsd_connect_qp() was allowed */
    struct ring_wake_page *wake_page; /* set, with `doorbell`, before the first ring is made */
    int doorbell;
    uint64_t client_id, features;
    struct verbsd_options options;
    struct stall stall;
    char path[sizeof(((struct sockaddr_un *)NULL)->sun_path)];
    char end_reason[ERROR_TEXT_SIZE]; /* set once, before `ended` */

    struct spinlock kick_lock;
    uint32_t next_kick;

    /* Guards all that follows. */
    pthread_mutex_t lock;
    pthread_cond_t progress;
    struct frame_queue output;
    uint64_t sent_bytes;
    struct frame_queue input;
    bool has_reader; /* a thread is receiving into `input` without the lock */
    uint64_t last_request_id;
    struct list unanswered;  /* calls, oldest first */
    struct list attachments; /* calls whose descriptor is not sent yet */
    struct list finished;    /* submitted calls that wait for verbsd_complete() */
    uint32_t uncompleted;
    uint32_t batched; /* submitted since the last attempt to send */
    uint32_t waiters; /* threads inside transport_wait() */

    /* For verbsd_get_fd(); -1 until then. */
    int epoll, finished_signal;
    bool signals_finished, signals_output;

    struct arenas arenas;
    struct table table;
};

/* The thread cannot be cancelled between these two. */
void connection_lock(struct verbsd *connection);
void connection_unlock(struct verbsd *connection);

/* Says why the connection is no good to this process: -ECHILD or -ENOTCONN. */
__attribute__((cold)) void connection_explain(struct verbsd *connection);

/* Comes before any use of the connection's locks or rings. */
static inline int connection_check_process(struct verbsd *connection)
{
    if (!process_socket_is_inherited(&connection->socket))
        return 0;
    connection_explain(connection);
    return -ECHILD;
}

static inline bool connection_has_ended(struct verbsd *connection)
{
    return atomic_load_explicit(&connection->ended, memory_order_acquire);
}

static inline int connection_check(struct verbsd *connection)
{
    int error = connection_check_process(connection);

    if (error || !connection_has_ended(connection))
        return error;
    connection_explain(connection);
    return -ENOTCONN;
}

/* A negative timeout has no deadline. */
static inline uint64_t deadline_after(int timeout_ms)
{
    if (timeout_ms <= 0)
        return timeout_ms ? NO_DEADLINE : 0;
    return monotonic_ns() + (uint64_t)timeout_ms * NS_PER_MS;
}

/* What is left, rounded up, as poll() takes it. */
static inline int deadline_left_ms(uint64_t deadline)
{
    uint64_t now;

    if (deadline == NO_DEADLINE || !deadline)
        return deadline ? -1 : 0;
    now = monotonic_ns();
    return now >= deadline ? 0 : (int)((deadline - now + NS_PER_MS - 1) / NS_PER_MS);
}
