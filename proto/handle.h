/* The public parts of a handle. */
#pragma once

#include <stdint.h>

#define HANDLE_SLOT_BITS 22
#define HANDLE_KIND_SHIFT 59

/* The values of Kind in verbsd.proto. */
enum kind {
    KIND_NONE,
    KIND_CONTEXT,
    KIND_BUFFER,
    KIND_PD,
    KIND_MR,
    KIND_MW,
    KIND_CHANNEL,
    KIND_CQ,
    KIND_XRCD,
    KIND_AH,
    KIND_SRQ,
    KIND_QP,
    KIND_CM_CHANNEL,
    KIND_CM_ID,
    KIND_COUNT,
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
