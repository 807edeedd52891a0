#include "daemon/device/soft/spans.h"

#include "proto/macros.h"

#include <stdbool.h>
#include <string.h>

/* The last word is read first, since the move may overwrite it. */
#define MOVE_ENDING_IN(type, to, from, length)                                                     \
    do {                                                                                           \
        size_t body = (length) - sizeof(type);                                                     \
        type last;                                                                                 \
                                                                                                   \
        memcpy(&last, (from) + body, sizeof(last));                                                \
        if (body > 0)                                                                              \
            memmove((to), (from), body);                                                           \
        __atomic_store_n((type *)((to) + body), last, __ATOMIC_RELEASE);                           \
    } while (0)

/*
 * memmove() stores in any order, but programs spin on the end of their buffer. So the end goes
 * last, after a release barrier, and as a whole word if it is one, so that a flag is never seen
 * torn.
 */
static void move_and_publish(char *to, const char *from, size_t length)
{
    uintptr_t end = (uintptr_t)to + length;

    if (length >= sizeof(uint64_t) && end % sizeof(uint64_t) == 0)
        MOVE_ENDING_IN(uint64_t, to, from, length);
    else if (length >= sizeof(uint32_t) && end % sizeof(uint32_t) == 0)
        MOVE_ENDING_IN(uint32_t, to, from, length);
    else
        MOVE_ENDING_IN(uint8_t, to, from, length);
}

static void copy(const struct soft_span *to, uint64_t to_offset, const struct soft_span *from,
                 uint64_t from_offset, uint64_t length)
{
    while (length > 0) {
        for (; to_offset >= to->length; to++)
            to_offset -= to->length;
        for (; from_offset >= from->length; from++)
            from_offset -= from->length;

        uint64_t room = MIN(to->length - to_offset, from->length - from_offset);

        if (room >= length) {
            move_and_publish(to->address + to_offset, from->address + from_offset, length);
            return;
        }
        memmove(to->address + to_offset, from->address + from_offset, room);
        to_offset += room;
        from_offset += room;
        length -= room;
    }
}

/* Whether early slices would overwrite the source of later ones. */
static bool lands_inside_source(const struct soft_spans *to, const struct soft_spans *from)
{
    return to->count == 1 && from->count == 1 &&
           (uintptr_t)to->span[0].address - (uintptr_t)from->span[0].address < from->length;
}

uint64_t soft_copy_slice(const struct soft_spans *to, const struct soft_spans *from, uint64_t done)
{
    uint64_t length = MIN(from->length - done, SOFT_SLICE_BYTES);
    uint64_t offset = lands_inside_source(to, from) ? from->length - done - length : done;

    copy(to->span, offset, from->span, offset, length);
    return length;
}

void soft_copy_at(const struct soft_spans *to, uint64_t offset, const struct soft_spans *from)
{
    copy(to->span, offset, from->span, 0, from->length);
}
