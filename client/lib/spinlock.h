/* A lock for a few instructions' work: one atomic exchange to take, a plain store to give back. */
#pragma once

#include "client/lib/wait.h"

/* Free when zeroed. */
struct spinlock {
    atomic_bool held;
};

static inline void spinlock_take(struct spinlock *lock)
{
    uint32_t turn = 0;

    while (atomic_exchange_explicit(&lock->held, true, memory_order_acquire)) {
        while (atomic_load_explicit(&lock->held, memory_order_relaxed))
            wait_for_thread(turn++);
    }
}

static inline void spinlock_give(struct spinlock *lock)
{
    atomic_store_explicit(&lock->held, false, memory_order_release);
}
