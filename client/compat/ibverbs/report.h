/* Failures, in the forms that libibverbs gives them. */
#pragma once

#include "client/compat/private.h"

#include <errno.h>
#include <stdbool.h>

/* Prints on standard error, unless a sentence that differs only in its numbers already was. */
void report_once(const char *sentence);

/* Whether a result means that the connection, and every object on it, is beyond reach. */
static inline bool is_disconnected(int result)
{
    return result == -ENOTCONN || result == -ECHILD;
}

/* Each takes a result in libverbsd's convention, and sets errno if it is a failure. */

static inline int as_errno(int result)
{
    return result < 0 ? verbsd_compat_errno(result) : 0;
}

static inline int as_minus_one(int result)
{
    return as_errno(result) ? -1 : 0;
}

static inline void *as_null(int result)
{
    verbsd_compat_errno(result);
    return NULL;
}
