/*
 * The process's mappings, as the kernel has them now. Programs unmap and move memory without
 * telling us, so nothing about an address is remembered.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct mapping {
    uint64_t start, end;
    uint64_t whole_start;   /* before anything was cut off */
    uint64_t offset;        /* of `start` in the file */
    uint64_t device, inode; /* as in struct stat; the inode is 0 for anonymous memory */
    int protection;
    bool shared;
    char name[320]; /* cut short if need be */
};

/*
 * Calls `visit` on each mapping that overlaps [from, to), in order, with what lies before `from`
 * cut off. `visit` may replace the mapping that it is given. Returns the first result that is not
 * 0, or a negative errno.
 */
int maps_walk(uint64_t from, uint64_t to, int (*visit)(const struct mapping *, void *context),
              void *context);

/*
 * Whether a recent walk had to read a long list to reach its first mapping. Before Linux 6.11 a
 * look-up reads all mappings below the address, and each region that stands alone adds to them.
 */
bool maps_are_slow(void);

/*
 * Opens the file behind a shared mapping, for writing too if that is writable, and gives its size.
 * Returns a new descriptor, -ENOENT if there is no way to the file, -EMEDIUMTYPE if it is not in
 * memory, or -EMFILE.
 */
int maps_open_file(const struct mapping *mapping, uint64_t *size);
