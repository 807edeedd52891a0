/*
 * Makes any request of the protocol from its descriptor. With no input it is a valid one about the
 * client's latest objects; the input picks other objects, and spoils up to three fields.
 */
#pragma once

#include "tests/fuzz/fuzzer.h"
#include "tests/fuzz/host.h"

#define IOVA 0x10000
#define CM_PORT 5000

/* Where things lie in a client's memory, unless the input says otherwise. */
enum {
    AT_WAKE_PAGE = 0,
    AT_CQ_RING = 2304,
    AT_SRQ_RING = 3328,
    AT_RECV_RING = 4352,
    AT_SEND_RING = 5376,
    AT_DATA = 8192,
    RING_ENTRIES = 8,
    SEND_STRIDE = 128,
    OTHER_STRIDE = 64,
};

/* Fixes a field. For a message, 1 is present; for a list, it is the length. */
struct setting {
    const char *field;
    uint64_t value;
};

struct draft {
    uint8_t *frame; /* with its header; good until the next draft */
    size_t size;
    int fd; /* or -1 */
};

/* `settings` may be NULL, and else ends with a NULL field. */
struct draft compose(struct peer *peer, const char *request, const struct setting *settings,
                     struct input *input);
/* The same, for a request that the input picks. */
struct draft compose_any(struct peer *peer, struct input *input);
/* Closes its descriptor. */
void draft_send(struct peer *peer, struct draft draft);
/* Sends it, and says whether it succeeded. */
bool draft_call(struct peer *peer, struct draft draft);

/* Calls a valid request: ask(peer, "create_cq", {"cqe", 4}). */
#define ask(peer, request, ...)                                                                    \
    draft_call((peer), compose((peer), (request), (struct setting[]){{""}, ##__VA_ARGS__, {0}},    \
                               &(struct input){0}))
