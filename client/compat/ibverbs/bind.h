/* The bind of a memory window, in libverbsd's terms. */
#pragma once

#include "client/compat/ibverbs/object.h"

static inline struct verbsd_mw_bind describe_bind(struct ibv_mw *mw,
                                                  const struct ibv_mw_bind_info *info)
{
    return (struct verbsd_mw_bind){
        .mw = {.id = handle_of(mw, mw).id, .rkey = mw ? mw->rkey : 0},
        .mr = handle_of(mr, info->mr),
        .addr = info->addr,
        .length = info->length,
        .access = info->mw_access_flags,
    };
}
