/*
 * How long the loop polls after its last work before it sleeps.
 *
 * With a processor to itself it should poll: a wake-up costs far more than a message. On a
 * processor that a spinning client shares, it must sleep at once: a sleeper that is woken takes the
 * processor from the spinner, but a poller waits out the spinner's time slice, which is
 * milliseconds.
 */
#pragma once

#include "daemon/datapath/queues.h"

void wait_policy_start(void);
/* Once a round. */
uint64_t wait_policy_linger_ns(void);
/* For each hot lane in that round: trades processor numbers with its client. */
void wait_policy_meet(struct lane *lane, bool worked);
