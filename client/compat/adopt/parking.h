/*
 * Keeps threads waiting in a signal handler, where ptrace cannot stop them. The signal is the one
 * by which glibc has all threads change their user ids, and which it lets no program block.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* In the program, around a pause. -ENOTSUP: glibc has no handler, so it did not start the threads.
 */
int parking_open(void);
void parking_close(void);

/* Signals a thread, once in a pause. Returns 1 if it did so now, 0, or a negative errno. */
int parking_summon(pid_t process, pid_t thread);

/* How many threads are in the handler. One that also sleeps stays there until parking_close(). */
unsigned parking_count(void);
