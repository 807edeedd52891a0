/*
 * Events that the process posts to itself. Only the daemon can make a channel readable, so each is
 * carried by a hidden id on the channel, which resolves the loopback address to cause an event.
 * The carrier has the user data of the id that it serves.
 */
#pragma once

#include "client/compat/rdmacm/id.h"

/* All need the lock. */

int posted_add(struct id *id, int type, int status, uint64_t argument);
/* If `carrier` is one of the id's, turns `event` into the oldest posted event, and returns true. */
bool posted_take(struct id *id, verbsd_cm_id carrier, struct rdma_cm_event *event);
void posted_migrate(struct id *id, verbsd_cm_channel channel);
void posted_drop(struct id *id);
