/* Protection domains, memory regions and memory windows. */
#pragma once

#include "daemon/device/soft/fault.h"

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

/* A queued bind. It names objects by key, since they may go before its turn. */
struct soft_bind {
    uint64_t addr, length;
    uint32_t window_key, region_key;
    unsigned access;
    uint8_t new_tag;
};

int soft_alloc_pd(struct device_context *context, struct device_pd **pd, struct error *error);
int soft_dealloc_pd(struct device_pd *pd, struct error *error);
int soft_reg_mr(struct device_pd *pd, const struct device_mr_attr *attr, struct device_mr **mr,
                struct error *error);
int soft_dereg_mr(struct device_mr *mr, struct error *error);
int soft_exchange_keys(struct device_mr *first, struct device_mr *second, struct error *error);
int soft_alloc_mw(struct device_pd *pd, enum ibv_mw_type type, struct device_mw **mw,
                  struct error *error);
int soft_dealloc_mw(struct device_mw *mw, struct error *error);

/* Both act for a QP in `pd`, and fill `fault` if they return false. */
bool soft_bind_window(struct device_pd *pd, uint32_t qp_num, const struct soft_bind *bind,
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
