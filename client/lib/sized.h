/* Structs that grow from release to release. */
#pragma once

#include "client/lib/error.h"
#include "util/macros.h"

#include <string.h>

static inline int sized_check_room(size_t size, size_t needed, const char *name)
{
    return size >= needed
               ? 0
               : fail(EINVAL, "the size of %s is given as %zu; it is %zu", name, size, needed);
}

/* For one that begins with `size`: a later release's will do, if it uses no new field. */
static inline int sized_check(const void *value, size_t known, const char *name)
{
    size_t size = *(const size_t *)value;

    if (!size || size == known)
        return 0;
    for (size_t offset = known; offset < size; offset++) {
        if (((const char *)value)[offset])
            return fail(EOPNOTSUPP, "%s uses a field that this libverbsd does not know", name);
    }
    return sized_check_room(size, known, name);
}

static inline int sized_check_reserved(uint32_t reserved, const char *name)
{
    return reserved ? fail(EINVAL, "the reserved field of %s is not 0", name) : 0;
}

/* Fills a caller's struct that is shorter or longer than the library's. */
static inline void sized_copy(void *to, size_t to_size, const void *from, size_t from_size)
{
    memcpy(to, from, MIN(to_size, from_size));
    if (to_size > from_size)
        memset((char *)to + from_size, 0, to_size - from_size);
}
