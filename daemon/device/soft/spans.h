/* Lists of the daemon's own memory, and the one copy between two of them. */
#pragma once

#include "daemon/device/soft/capacity.h"

struct soft_span {
    char *address;
    uint64_t length; /* never 0 */
};

/* Good only within the step that checked its keys. */
struct soft_spans {
    unsigned count;
    uint64_t length;
    struct soft_span span[SOFT_MAX_SGE];
};

static inline void soft_spans_clear(struct soft_spans *spans)
{
    spans->count = 0;
    spans->length = 0;
}

static inline void soft_spans_append(struct soft_spans *spans, void *address, uint64_t length)
{
    if (length == 0)
        return;
    spans->span[spans->count++] = (struct soft_span){address, length};
    spans->length += length;
}

/*
 * Copies the next slice of `from` into `to`, which is at least as long, after `done` bytes were
 * copied. Returns the slice's length. The last byte of the message is the last to become visible.
 */
uint64_t soft_copy_slice(const struct soft_spans *to, const struct soft_spans *from, uint64_t done);

/* Copies all of `from` to `offset` bytes into `to`, with the same promise. */
void soft_copy_at(const struct soft_spans *to, uint64_t offset, const struct soft_spans *from);
