/*
 * Runs a job while nothing else in the process writes memory, so that it can copy a page and
 * replace it without losing a write.
 *
 * The job has a stack of its own, and signals are blocked. It may run in a helper process that
 * shares the memory and descriptors. It must take no lock, allocate with malloc() or touch errno;
 * and between copying a page and replacing it, it must write nowhere but to that stack.
 */
#pragma once

#include <stdint.h>

/* Returns 0 or a negative errno. */
typedef int pause_job(void *context);

/* If set, it runs whenever the threads that have yet to pause all wait in the kernel. */
extern pause_job *_Atomic pause_unblock;

/*
 * Pauses all other threads, if there are any. Returns the job's result, or else -ENOTSUP if this
 * process cannot be paused, -EBUSY if a thread would not stop, or another negative errno.
 */
int pause_run(pause_job *job, void *context);

/*
 * The same for a job that only reads [start, end) and maps something over it. Where userfaultfd is
 * allowed, this holds up only the threads that write there. The pages must be present.
 */
int pause_run_on(uint64_t start, uint64_t end, pause_job *job, void *context);

/* For a forked child, which lacks the thread whose job was running. */
void pause_forget(void);
