/* The sentence behind verbsd_last_error(), and checks of structs that grow between releases. */
#pragma once

#include "util/macros.h"

#include <errno.h>
#include <string.h>

#define ERROR_TEXT_SIZE 512

/* Its arguments may include the sentence that it replaces. */
__attribute__((cold, format(printf, 1, 2))) void last_error_set(const char *format, ...);

/* Records the cause for this thread, and gives the negative of `error`. */
#define fail(error, ...) (last_error_set(__VA_ARGS__), -(error))
#define fail_no_memory() fail(ENOMEM, "out of memory")

/* Records "<what>: <errno's text>", and gives -errno. */
__attribute__((cold)) int last_error_from_errno(const char *what);

static inline int fail_errno(const char *what)
{
    int error = last_error_from_errno(what);

    return error < 0 ? error : -EIO;
}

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

/* The same for one that also has a `reserved` field. */
static inline int sized_check_reserved(const void *value, size_t known, const uint32_t *reserved,
                                       const char *name)
{
    return sized_check(value, known, name)
               ?: *reserved ? fail(EINVAL, "the reserved field of %s is not 0", name)
                            : 0;
}

/* Fills a caller's struct that is shorter or longer than the library's. */
static inline void sized_copy(void *to, size_t to_size, const void *from, size_t from_size)
{
    memcpy(to, from, MIN(to_size, from_size));
    if (to_size > from_size)
        memset((char *)to + from_size, 0, to_size - from_size);
}
