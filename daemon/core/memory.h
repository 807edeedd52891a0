/*
 * Client memory that the daemon maps. It touches only sealed memfds, which cannot shrink under a
 * mapping and so never raise SIGBUS. Other files are mapped only for a device to pin.
 */
#pragma once

#include "daemon/core/object.h"

/*
 * Mappings are scarce, so ranges share them: each covers whole chunks of this size. A buffer of
 * one chunk is mapped for life; a larger one may be a sparse file of terabytes, and is mapped as
 * needed.
 */
#define MAPPING_CHUNK_SIZE (UINT64_C(64) << 20)

/* Counted by reference. It may outlive its buffer. */
struct mapping;

struct buffer {
    struct object object;
    struct descriptor *file;
    uint64_t size, page_size;
    bool pin_only, read_only;
    struct mapping *whole;
    struct list mappings;
    bool holds_rings;
};

struct extent {
    struct buffer *buffer;
    uint64_t offset, length;
};

uint64_t memory_page_size(void);

/* Checks the file, and may take it and set *file to NULL. */
int buffer_new(struct client *client, struct descriptor **file, bool pin_only,
               struct buffer **buffer, struct error *error);
/* Looks up the buffer and checks the range. */
int extent_find(struct client *client, uint64_t buffer, uint64_t offset, uint64_t length,
                struct extent *extent, struct error *error);
/* The same, for one who will not touch the bytes. */
int extent_find_to_pin(struct client *client, uint64_t buffer, uint64_t offset, uint64_t length,
                       struct extent *extent, struct error *error);

/* Makes `count` extents, none empty, appear side by side at *address. */
int memory_map(const struct extent *extents, size_t count, struct mapping **mapping, void **address,
               struct error *error);
/* The same, with *address equal to `iova` modulo the extents' page size and modulo `modulus`. */
int memory_map_as(const struct extent *extents, size_t count, uint64_t iova, uint64_t modulus,
                  struct mapping **mapping, void **address, struct error *error);
/* Takes NULL. The last release unmaps on a worker, and the charge lasts until then. */
void mapping_release(struct mapping *mapping);
