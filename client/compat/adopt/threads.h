/* The process's other threads: counting, pausing and inspecting them through /proc. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct threads {
    pid_t process, caller;
    int directory;
    bool signalled;
};

/* False also when it cannot be told. */
bool threads_caller_is_alone(void);

int threads_open(struct threads *threads);
void threads_close(struct threads *threads);

/*
 * For a helper process, while the caller of threads_open() waits for it as in vfork(). Stops all
 * the other threads; threads_resume() must follow even a failure. -EBUSY means that one would not
 * stop.
 */
int threads_pause(struct threads *threads);
void threads_resume(struct threads *threads);

/*
 * Whether a thread may be asleep on a process-shared futex in [start, end). The kernel knows such a
 * futex by what backs the page, so the sleeper would miss a wake-up after the page is replaced.
 */
bool threads_may_sleep_on(struct threads *threads, uint64_t start, uint64_t end);
