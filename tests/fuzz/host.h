/*
 * The daemon inside the fuzzer, and its clients. It has soft0 alone or, with ON_CARD, the simulated
 * card alone. There is one thread and a clock that counts its readings, so that an input does the
 * same each time.
 */
#pragma once

#include "proto/handle.h"
#include "proto/verbsd.pb-c.h"

#include <stdbool.h>

#define HOST_DEVICE (ON_CARD ? "card0" : "soft0")

/* The last is a tenant with small quotas. */
#define PEER_COUNT 3
#define PEER_MEMORY_SIZE 32768
#define PEER_MAX_EVENT_SOCKETS 8
#define REMEMBERED 8

/* The latest values of something that the daemon gave out. They stay when it is destroyed. */
struct recent {
    uint64_t values[REMEMBERED];
    unsigned count;
};

struct peer {
    int socket; /* -1 while it is not connected */
    int memfd, doorbell;
    uint8_t *memory;
    int event_sockets[PEER_MAX_EVENT_SOCKETS];
    unsigned event_socket_count;
    struct recent handles[KIND_COUNT], lkeys;
};

enum shared_number {
    NUMBER_RKEY,
    NUMBER_QP,
    NUMBER_SRQ,
    NUMBER_CLIENT,
    NUMBER_COUNT,
};

extern struct peer peers[PEER_COUNT];
/* What clients would tell each other. */
extern struct recent shared_numbers[NUMBER_COUNT];

/* Age 0 is the latest. Gives 0 if there is none. */
uint64_t recent_at(const struct recent *recent, unsigned age);

void host_begin(void);
/* Hangs up on everyone, and requires that nothing is left. */
void host_end(void);
void host_turn(void);
void host_skip_time(uint64_t nanoseconds);
/* Lets so many calls of the card pass, and fails the next. Destroying never fails. */
void host_fail_card_call(unsigned after);

/* Connects, without a hello. */
void peer_connect(struct peer *peer);
void peer_hang_up(struct peer *peer);
/* `fd` may be -1. */
void peer_send(struct peer *peer, const void *bytes, size_t size, int fd);
/* Requires a reply or a hang-up, and remembers what it names. True if it is a success. */
bool peer_await_reply(struct peer *peer);
/* The end to send, which the caller closes. */
int peer_new_event_socket(struct peer *peer);
void peer_read_events(struct peer *peer);
