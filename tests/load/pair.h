/* Two connected RC QPs, and verified traffic between them. Any failure ends the process. */
#pragma once

#include <stdbool.h>
#include <verbsd.h>

#define PAIR_QUEUE_DEPTH 64
#define PAIR_TIMEOUT_MS 120000

struct end {
    struct verbsd *verbsd;
    verbsd_context context;
    verbsd_pd pd;
    verbsd_buffer buffer;
    verbsd_mr mr;
    verbsd_channel channel;
    verbsd_cq cq;
    verbsd_qp qp;
};

struct pair {
    struct end near, far;
    size_t size; /* of each end's buffer */
    uint64_t random;
};

/* Gives `result`, if it is no error. */
int check(int result);

void pair_open(struct pair *pair, size_t size, bool one_connection);
void pair_close(struct pair *pair);
/* Makes each region `times` views of its buffer, so that long messages need little memory. */
void pair_stretch(struct pair *pair, size_t times);

/* From the near end, with the same place in both buffers. */
void pair_post(struct pair *pair, enum ibv_wr_opcode opcode, size_t offset, uint32_t length);
/* A send, write, read or atomic of a random size, with every byte checked. */
void pair_exchange(struct pair *pair);
/* Gives the near end a new PD with an object of each other kind, and returns that PD. */
verbsd_pd pair_furnish(struct pair *pair);
