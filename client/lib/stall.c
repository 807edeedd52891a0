#include "client/lib/stall.h"

#include "client/lib/transport.h"
#include "client/lib/wake.h"

#include <stdio.h>

/* Silence is counted in periods, so that time in which the program itself was stopped is one. */
#define PERIODS 4

static bool is_watching(struct verbsd *connection)
{
    return connection->options.on_stall &&
           !atomic_load_explicit(&connection->stall.told, memory_order_relaxed) &&
           !connection_has_ended(connection);
}

static uint64_t end_of_period(const struct verbsd *connection)
{
    return monotonic_ns() + (uint64_t)connection->options.stall_ms * NS_PER_MS / PERIODS;
}

/* Needs the lock, and drops it meanwhile. */
static void tell(struct verbsd *connection)
{
    char sentence[ERROR_TEXT_SIZE];

    if (atomic_exchange(&connection->stall.told, true))
        return;
    snprintf(sentence, sizeof(sentence),
             "verbsd at %s has not answered for %g s (is it stopped?); still waiting",
             connection->path, connection->options.stall_ms / 1000.0);
    connection->waiters++;
    pthread_mutex_unlock(&connection->lock);
    connection->options.on_stall(sentence, connection->options.user_data);
    pthread_mutex_lock(&connection->lock);
    connection->waiters--;
}

void stall_wait(struct verbsd *connection, bool (*is_done)(const void *subject),
                const void *subject, uint64_t deadline)
{
    for (int period = 0; is_watching(connection) && !is_done(subject); period++) {
        uint64_t end = end_of_period(connection);

        if (period == PERIODS)
            tell(connection);
        else if (end < deadline)
            transport_wait(connection, is_done, subject, end);
        else
            break;
    }
    transport_wait(connection, is_done, subject, deadline);
}

/* A daemon that runs takes the probe, whatever the program is polling for. */
static void end_period(struct verbsd *connection)
{
    struct stall *stall = &connection->stall;

    if (stall->probe && atomic_load_explicit(stall->probe, memory_order_relaxed) == WAKE_PROBE) {
        if (++stall->silent_periods == PERIODS)
            tell(connection);
        return;
    }
    stall->silent_periods = 0;
    stall->probe = wake_probe(connection);
}

void stall_probe(struct verbsd *connection)
{
    _Atomic uint64_t *period_end = &connection->stall.period_end_ns;
    uint64_t end = atomic_load_explicit(period_end, memory_order_relaxed);

    if (!is_watching(connection) || monotonic_ns() < end ||
        !atomic_compare_exchange_strong(period_end, &end, end_of_period(connection)))
        return;
    connection_lock(connection);
    if (connection->wake_page)
        end_period(connection);
    connection_unlock(connection);
}
