/* The device's side of a CQ: polling it, and arming it so that the loop can sleep. */
#pragma once

#include "daemon/datapath/queues.h"

/* One round's work for a hot CQ, which may cool it. True if there were completions. */
bool cq_serve(struct cq *cq, uint64_t linger_ns);
/* Stops polling a CQ, and arms its device instead. */
void cq_rest(struct cq *cq);
/* Moves what the device has to the ring now, for a request that depends on it. */
void cq_catch_up(struct cq *cq);
int cq_arm(struct cq *cq, bool solicited_only, struct error *error);
/* device_host.cq_event */
void cq_on_device_event(void *user);
