/*
 * One of the self-test's two processes: an ordinary user of verbsd.h. It takes orders from its
 * parent and reports on each, so the two move in step and never wait for each other.
 */
#pragma once

#include "proto/handle.h"

#include <verbsd.h>

#define SELFTEST_MESSAGE_SIZE 65536

enum selftest_action {
    ACTION_OPEN,
    ACTION_CREATE,
    ACTION_CONNECT,
    ACTION_SEND,
    ACTION_WRITE,
    ACTION_CHECK_WRITTEN,
    ACTION_READ,
    ACTION_CREATE_THE_REST,
    ACTION_CHECK_ALIVE,
};

/* What a client tells of itself. */
struct selftest_info {
    struct verbsd_qp_address address;
    uint64_t memory;
    uint32_t rkey;
    uint32_t seed;                /* of the bytes that it offers */
    uint64_t handles[KIND_COUNT]; /* 0 where it has none */
    uint32_t lacking;             /* a bit for each kind that the device does not have */
};

struct selftest_order {
    enum selftest_action action;
    struct selftest_info peer;
};

struct selftest_report {
    char error[512]; /* empty for success */
    struct selftest_info info;
};

/* Serves orders from the packet socket `parent` until it ends, then disconnects. */
void selftest_client_serve(int parent, const char *socket_path, const char *device);
