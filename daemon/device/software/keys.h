/* Turns keys and addresses into memory. Every byte that moves passes here. */
#pragma once

#include "daemon/device/software/memory.h"

/*
 * Resolves the first `limit` bytes of a scatter/gather list, or all if it is shorter. `access` is
 * IBV_ACCESS_LOCAL_WRITE or 0.
 */
bool soft_access_local(const struct device_pd *pd, const struct ibv_sge *sg_list, unsigned num_sge,
                       unsigned access, uint64_t limit, struct soft_spans *spans,
                       struct soft_fault *fault);

/* A range that a peer asks for through QP `qp_num`, with one IBV_ACCESS_REMOTE_* right. */
struct soft_range {
    uint64_t addr, length;
    uint32_t key;
    unsigned access;
    uint32_t qp_num; /* 0 for local access */
};

bool soft_access_remote(const struct device_pd *pd, const struct soft_range *range,
                        struct soft_spans *spans, struct soft_fault *fault);

/* The name of one IBV_ACCESS_* right. */
const char *soft_right_name(unsigned access);
