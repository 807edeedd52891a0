/* The wait policy: when a thread that finds nothing to do makes way for others. */
#pragma once

#include "proto/ring.h"

/* How often posts and empty polls look whether the daemon is still there. */
#define WAIT_LOOK_INTERVAL_NS (4 * NS_PER_MS)

void wait_note_post(struct ring_wake_page *page);
/* `streak` counts the CQ's empty polls in a row, from 1. */
void wait_after_empty_poll(struct ring_wake_page *page, uint32_t streak);
/* After a poll whose last completion was of an RDMA write. */
void wait_after_write(struct ring_wake_page *page);
/* One turn, from 0, of waiting for the daemon to take work. False once it is time to ask it. */
bool wait_for_daemon(struct ring_wake_page *page, uint32_t turn);
/* One turn, from 0, of waiting for another thread. */
void wait_for_thread(uint32_t turn);
/* Between the polls of verbsd_wait_cq(). */
void wait_between_polls(uint64_t waited_ns);
