/* A client's wake page, doorbell and hot queues. */
#pragma once

#include "daemon/datapath/queues.h"

int lanes_start(void);
void lanes_stop(void);

void lane_init(struct lane *lane, struct client *client);
/* On success takes the eventfd and sets *doorbell to NULL. */
int lane_attach(struct lane *lane, const struct ring_place *place, struct descriptor **doorbell,
                struct error *error);
/* Takes no more work from the client. */
void lane_halt(struct lane *lane);
/* After the client's last object. */
void lane_finish(struct lane *lane);

/* Starts polling a QP, SRQ or CQ, and gives it. NULL if the handle is none of those. */
struct object *lane_kick(struct lane *lane, uint64_t handle);

enum flush_result {
    FLUSH_NOTHING,
    FLUSH_DONE,
    FLUSH_UNFINISHED, /* the deadline came, or a worker has one of its QPs: call again */
};

/* Posts all that the client had put in its rings when the flush began. */
enum flush_result lane_flush(struct lane *lane, uint64_t deadline_ns);
