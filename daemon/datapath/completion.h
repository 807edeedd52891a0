/* The device's side of a CQ: taking its completions, and arming it so that the loop can sleep. */
#pragma once

#include "daemon/datapath/queues.h"

/* A CQ's polled.poll */
bool cq_poll(struct polled *polled);
/* Stops polling a CQ, and arms its device instead. */
void cq_rest(struct cq *cq);
/* Moves what the device has to the ring now, for a request that depends on it. */
void cq_catch_up(struct cq *cq);
int cq_arm(struct cq *cq, bool solicited_only, struct error *error);
/* device_callbacks.complete and cq_event */
bool cq_on_completion(void *user, const struct device_wc *completion);
void cq_on_device_event(void *user);
