/* Why a request failed, in two forms, so that no owner learns another's addresses or keys. */
#pragma once

#include "daemon/device/soft/context.h"

struct soft_fault {
    const struct soft_owner *owner; /* whose memory `detail` speaks of; NULL if nobody's */
    const char *summary;            /* what all others are told */
    struct error detail;
};

/* Fills `fault` and evaluates to false. */
#define soft_fault_private(fault, whose, for_others, ...)                                          \
    ((fault)->owner = (whose), (fault)->summary = (for_others),                                    \
     error_format(&(fault)->detail, __VA_ARGS__), false)

/* The same for a sentence that anybody who hears of the failure may read. */
#define soft_fault_public(fault, ...) soft_fault_private(fault, NULL, NULL, __VA_ARGS__)

static inline const char *soft_fault_text(const struct soft_fault *fault,
                                          const struct soft_owner *reader)
{
    return !fault->owner || fault->owner == reader ? fault->detail.text : fault->summary;
}

static inline const char *soft_plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}
