/* The process's other threads: counting, pausing and inspecting them through /proc. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct threads {
    pid_t process, caller;
    int directory;
    bool by_signal; /* rather than by ptrace */
    pid_t untraceable;
};

/* False also when it cannot be told. */
bool threads_caller_is_alone(void);

int threads_open(struct threads *threads);
void threads_close(struct threads *threads);

/* Around a pause `by_signal`. -ENOTSUP: glibc has no handler, so it did not start the threads. */
int threads_prepare_signal(void);
void threads_resume(void);

/*
 * For a helper process, while the caller of threads_open() waits for it. Stops all the other
 * threads: until the helper exits or, `by_signal`, until threads_resume(). Calls `unblock`, if any,
 * whenever the only ones left wait in the kernel, and would stop on their way out.
 *
 * -EPERM means that one cannot be traced, and -EBUSY that one would not stop.
 */
int threads_pause(struct threads *threads, int (*unblock)(void *));

/*
 * Whether a thread may be asleep on a process-shared futex in [start, end). The kernel knows such a
 * futex by what backs the page, so the sleeper would miss a wake-up after the page is replaced.
 */
bool threads_may_sleep_on(struct threads *threads, uint64_t start, uint64_t end);
