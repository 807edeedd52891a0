/* Protection domains, memory regions and memory windows, and what their keys open. */
#pragma once

#include "daemon/device/software/link.h"

#define SOFT_KEY_TAG_BITS 8

/* What a key opens. The key is its number in the device's table, followed by an 8-bit tag. */
struct soft_grant {
    uint32_t key;
    unsigned access;
    struct device_pd *pd;
    struct location start;
    uint64_t iova, length;
    uint32_t qp_num;     /* the only QP that a bound type 2 window serves; else 0 */
    uint8_t window_type; /* 0 for a region */
    bool valid;          /* false for a window that is not bound */
};

SOFT_OPERATION(alloc_pd);
SOFT_OPERATION(dealloc_pd);
SOFT_OPERATION(reg_mr);
SOFT_OPERATION(dereg_mr);
SOFT_OPERATION(exchange_keys);
SOFT_OPERATION(alloc_mw);
SOFT_OPERATION(dealloc_mw);

/* Both fill `fault` if they return false. */
bool soft_bind_window(const struct soft_qp *qp, const struct soft_send *send,
                      struct soft_fault *fault);
/* `through_qp` is the QP that a remote request came in on, or 0 for a local one. */
bool soft_invalidate(struct device_pd *pd, uint32_t through_qp, uint32_t key,
                     struct soft_fault *fault);

/* By integers, since an implicit on-demand region starts at NULL. */
static inline struct location soft_grant_location(const struct soft_grant *grant, uint64_t iova)
{
    struct location location = grant->start;

    location.address = (char *)((uintptr_t)location.address + (iova - grant->iova));
    return location;
}

/* The grant that has this key's number. Its tag may differ. */
static inline struct soft_grant *soft_find_grant(const struct device_pd *pd, uint32_t key)
{
    return numbers_find(&soft_device_of(pd->context)->keys, key >> SOFT_KEY_TAG_BITS);
}
