/* The sentence behind verbsd_last_error(). */
#pragma once

#include <errno.h>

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
