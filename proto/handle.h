/* The kinds of object, and the public parts of a handle. */
#pragma once

#include <stdint.h>

#define HANDLE_SLOT_BITS 22
#define HANDLE_KIND_SHIFT 59

/* Where an object stands among its owner's dependants, and so when a cascade reaches it. */
enum destroy_order {
    DESTROY_LATE,
    DESTROY_EARLY, /* what carries traffic, so that it stops before its memory goes */
    DESTROY_FIRST, /* windows; and ports, which a client that left gives up before anything slow */
};

/*
 * Every kind of object, in the order of Kind in verbsd.proto. A kind is owned by, and uses, only
 * kinds above it. The columns: its constant; its name in JSON and tables, which with an "s" is the
 * key of its quota; its name in sentences; whether it belongs to a device; its destroy_order; and
 * its default quota.
 */
/* clang-format off */
#define KINDS(X) \
    X(CONTEXT,    "context",    "context",            true,  EARLY, 4096) \
    X(BUFFER,     "buffer",     "buffer",             false, LATE,  8192) \
    X(PD,         "pd",         "PD",                 true,  EARLY, 16384) \
    X(MR,         "mr",         "MR",                 true,  LATE,  65536) \
    X(MW,         "mw",         "MW",                 true,  FIRST, 65536) \
    X(CHANNEL,    "channel",    "completion channel", true,  LATE,  2048) \
    X(CQ,         "cq",         "CQ",                 true,  LATE,  16384) \
    X(XRCD,       "xrcd",       "XRCD",               true,  LATE,  1024) \
    X(AH,         "ah",         "AH",                 true,  LATE,  8192) \
    X(SRQ,        "srq",        "SRQ",                true,  LATE,  4096) \
    X(QP,         "qp",         "QP",                 true,  EARLY, 16384) \
    X(CM_CHANNEL, "cm_channel", "connection channel", false, FIRST, 2048) \
    X(CM_ID,      "cm_id",      "connection id",      false, LATE,  16384)
/* clang-format on */

#define KIND_CONSTANT(KIND, ...) KIND_##KIND,

enum kind {
    KIND_NONE,
    KINDS(KIND_CONSTANT) KIND_COUNT,
};

static inline uint32_t handle_slot(uint64_t handle)
{
    return handle & ((1U << HANDLE_SLOT_BITS) - 1);
}

/* Up to 31 for a handle from outside. */
static inline unsigned handle_kind(uint64_t handle)
{
    return handle >> HANDLE_KIND_SHIFT;
}
