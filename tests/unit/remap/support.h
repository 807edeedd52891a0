/* Plays the daemon: maps a hold's extents a second time. */
#pragma once

#include "client/compat/remap/fork.h"
#include "client/compat/remap/remap.h"
#include "util/macros.h"

#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#define PAGE ((size_t)getpagesize())
#define MIB ((size_t)1 << 20)

/* For threads and children, where cmocka cannot report. */
#define REQUIRE(condition) ((condition) ? (void)0 : requirement_failed(#condition, __LINE__))
_Noreturn void requirement_failed(const char *condition, int line);

struct region {
    struct remap_hold *hold;
    uint8_t *local, *remote; /* the same bytes, as the program and the daemon see them */
    size_t length;
};

struct region region_open(void *address, size_t length);
struct region region_open_read_only(const void *address, size_t length);
void region_close(struct region *region);

/* Around a fork, which would take the daemon's mapping for one of the program's. */
void region_unmap(struct region *region);
void region_map(struct region *region);

/* Both ways. Overwrites the region with `value`. */
void assert_shared(const struct region *region, uint8_t value);
void assert_refused(const void *address, size_t length, bool writable, int code, const char *words);

uint8_t *map_private(size_t length);
bool is_filled(const void *bytes, uint8_t value, size_t length);
/* Like "rw-p", from /proc/self/maps. */
const char *permissions_at(const void *address);
size_t mappings_in(const void *address, size_t length);
/* What the store occupies, all holds together. */
size_t stored_bytes(void);

/* Waits for a child and returns its wait status. */
int status_of(pid_t child);
void run_in_child(void (*function)(void));
void drop_capabilities(void);
void wait_for(atomic_int *value, int least);

/*
 * Runs the tests as they are, and again as in a container on an old kernel: not root, no locked
 * memory, and userfaultfd, ptrace and PROCMAP_QUERY denied. Discards go unguarded there.
 */
int run_twice(const struct CMUnitTest *tests, size_t count);
bool is_confined(void);
