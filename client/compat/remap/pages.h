/* Moves pages into the store and out again, at unchanged addresses. Callers hold store_lock. */
#pragma once

#include "client/compat/remap/store.h"

/* Whole pages of one protection, and their place in the store. */
struct span {
    uint64_t address, length, offset;
    int protection;
};

/* The part of a mapping of the store that shows these offsets. */
static inline struct span span_in(const struct mapping *mapping, struct interval pages)
{
    return (struct span){.address = mapping->start + (pages.start - mapping->offset),
                         .length = pages.end - pages.start,
                         .offset = pages.start,
                         .protection = mapping->protection};
}

static inline struct interval offsets_of(const struct mapping *mapping)
{
    return (struct interval){mapping->offset, mapping->offset + (mapping->end - mapping->start)};
}

/*
 * Moves private pages to vacant offsets, piece by piece. After a failure some may have moved.
 * -ENOLCK: they cannot be guarded against discards, and the user has not waived that.
 */
int pages_share(struct span span, bool anonymous);

/*
 * Makes private and frees whichever of these pages have no hold. They were last seen at `address`.
 * Pages that cannot be moved now stay shared, which is safe.
 */
void pages_release(struct interval pages, uint64_t address);

/* Copies from the store into zeroed memory, leaving holes untouched. */
int pages_read(struct span span, uint64_t destination);

/* The rest are for jobs of pause_run(). */

/* Maps the store over the span. The caller guards it against discards. */
int pages_map(struct span span);
/* Makes private and frees the pages of a shared mapping of the store that have no hold. */
int pages_restore_unheld(const struct mapping *mapping, void *unused);
/* Turns a private mapping of the store into anonymous memory, by way of `scratch`. */
int pages_detach(struct span span, void *scratch);
/* Copies from the last word to the first. */
void pages_copy(void *destination, const void *source, uint64_t length);
