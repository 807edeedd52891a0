/* A connection's socket: who is on it, frames and descriptors in, frames out. It never waits. */
#pragma once

#include "daemon/core/client.h"
#include "proto/frame.h"

/* Descriptors that have arrived ahead of their requests. */
#define WIRE_MAX_DESCRIPTORS 16

struct wire {
    struct descriptor *socket;
    struct frame_queue input, output;
    struct descriptor *descriptors[WIRE_MAX_DESCRIPTORS];
    unsigned descriptor_count;
    uint64_t output_charge;
    bool at_end; /* the client will send no more */
};

/* Takes `fd`. False if memory ran out. */
bool wire_open(struct wire *wire, struct account *account, int fd);
/* Reads once. An error means that the connection cannot go on. */
int wire_receive(struct wire *wire, struct client *client, struct error *error);
/* The oldest descriptor that has arrived, or NULL. */
struct descriptor *wire_take_descriptor(struct wire *wire);
/* Sends what fits, and charges the rest. -EPIPE if the client is gone. */
int wire_send(struct wire *wire, struct client *client, struct error *error);
/* Frees the buffers that are empty, so that an idle connection holds none. */
void wire_trim(struct wire *wire);

/* Closes it, after a last word to the client if `code`, a positive errno, is not 0. */
void wire_close(struct wire *wire, int code, const char *reason);

/* Sets all of `who` but its tenant. The caller frees who->groups, also after a failure. */
int peer_identify(int fd, struct identity *who, pid_t *pid);
/* Whether it connected from the daemon's network namespace; false if that cannot be told. */
bool peer_shares_network(int fd);
