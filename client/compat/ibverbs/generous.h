/* Devices round queue sizes up, and programs have come to need the slack. */
#pragma once

#include "util/macros.h"

#include <errno.h>
#include <stdbool.h>

/* `wanted`, but at most `limit` and at least `asked`, so that too much is still refused. */
static inline uint32_t generous_size(uint32_t asked, uint64_t wanted, int limit)
{
    uint64_t granted = MIN(wanted, (uint64_t)limit);

    return MAX(asked, granted);
}

static inline uint64_t power_of_two_above(uint32_t value)
{
    return value ? UINT64_C(1) << (32 - __builtin_clz(value)) : 1;
}

static inline uint32_t generous_depth(uint32_t asked, int limit)
{
    return asked ? generous_size(asked, power_of_two_above(asked - 1), limit) : 0;
}

/* Whether a refusal may be due to the rounding, so that the exact size is worth a try. */
static inline bool may_be_too_generous(int result)
{
    return result == -EINVAL || result == -ENOMEM || result == -EDQUOT;
}
