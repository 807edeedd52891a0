#include "daemon/device/soft/spans.h"

/* The rest of the span in which byte `offset` lies. */
static inline struct soft_span span_from(const struct soft_spans *spans, uint64_t offset)
{
    const struct soft_span *span = spans->span;
    struct soft_span rest;

    for (; offset >= span->length; span++)
        offset -= span->length;
    rest = *span;
    rest.start.address += offset;
    rest.length -= offset;
    return rest;
}

/* Whether early slices would overwrite the source of later ones. */
static bool lands_inside_source(const struct soft_spans *to, const struct soft_spans *from)
{
    const struct location *target = &to->span[0].start, *source = &from->span[0].start;

    return to->count == 1 && from->count == 1 && target->space == source->space &&
           (uintptr_t)target->address - (uintptr_t)source->address < from->length;
}

static void copy_mapped_spans(const struct soft_spans *to, const struct soft_spans *from,
                              uint64_t offset, uint64_t end)
{
    while (offset < end) {
        struct soft_span target = span_from(to, offset), source = span_from(from, offset);
        uint64_t length = MIN(end - offset, MIN(target.length, source.length));

        copy_mapped(target.start.address, source.start.address, length);
        offset += length;
    }
}

struct copy_result soft_copy_slice(struct soft_transfer *transfer, const struct soft_spans *to,
                                   const struct soft_spans *from)
{
    bool by_address = to->by_address || from->by_address;
    uint64_t left = from->length - transfer->bytes_done, length, offset;
    struct copy_result result = {.status = COPY_DONE};

    if (transfer->bytes_done >= from->length)
        return result;
    if (!transfer->slot.copy)
        transfer->slice_limit = by_address ? copy_allowed_length(&transfer->slot) : COPY_MAX_BYTES;
    length = MIN(left, transfer->slice_limit);
    offset = lands_inside_source(to, from) ? left - length : transfer->bytes_done;

    if (by_address || transfer->slot.copy) {
        struct soft_span target = span_from(to, offset), source = span_from(from, offset);

        length = MIN(length, MIN(target.length, source.length));
        result = copy_run(&transfer->slot, &(struct copy_request){target.start, source.start,
                                                                  length, length == left});
    } else {
        copy_mapped_spans(to, from, offset, offset + length);
        result.length = length;
    }
    if (result.status == COPY_DONE)
        transfer->bytes_done += result.length;
    return result;
}

enum copy_status soft_post_copy(const struct soft_spans *to, uint64_t offset,
                                const struct soft_spans *from)
{
    enum copy_status status = COPY_DONE;

    for (uint64_t done = 0; done < from->length && status <= COPY_PENDING;) {
        struct soft_span target = span_from(to, offset + done), source = span_from(from, done);
        uint64_t length = MIN(target.length, source.length);

        status = copy_post(target.start, source.start.address, length);
        done += length;
    }
    return status;
}
