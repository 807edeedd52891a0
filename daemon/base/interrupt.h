/*
 * Cuts short the waits of the calling thread. The last close of a socket waits as long as its
 * SO_LINGER says, which a client chooses, but gives up on a signal. So a timer keeps sending one.
 */
#pragma once

#include <stdbool.h>
#include <time.h>

struct interrupter {
    timer_t timer;
    bool running;
};

/* Before the first thread. */
void interrupts_prepare(void);

/* If the kernel has no timer to spare, waits go uninterrupted. */
struct interrupter interrupter_start(void);
/* Keeps errno. */
void interrupter_stop(struct interrupter interrupter);

/* For a descriptor that came from a client, or a socket in which such descriptors may wait. */
void close_without_lingering(int fd);
