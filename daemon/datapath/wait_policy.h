/*
 * What the loop does when it runs out of work.
 *
 * With a processor to itself it polls for a while: a wake-up costs far more than a message.
 *
 * On a processor that a spinning client shares, it sleeps at once. A sleeper that is woken takes
 * the processor from the spinner, but a poller waits out the spinner's time slice, which is
 * milliseconds.
 *
 * There a client that streams requests would wake it for each one. So now and then it tries a short
 * nap with the rings still watched, and keeps napping for as long as that gathers batches.
 */
#pragma once

#include "daemon/datapath/queues.h"

void wait_policy_start(void);
/* Returns how long a queue is polled without work. */
uint64_t wait_policy_begin_round(void);
/* For each client that is polled in the round: trades hints with its client. */
void wait_policy_meet(struct client_queues *queues, bool worked);
/* May nap, but not through an event on the loop. True if it did. */
bool wait_policy_end_round(bool was_idle);
