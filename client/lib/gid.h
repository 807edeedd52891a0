/* Searching a port's GID table. */
#pragma once

#include <netinet/in.h>
#include <stdbool.h>
#include <verbsd.h>

#define GID_SCORE_BEST 100

/*
 * Finds the first entry with the highest score, and stops at GID_SCORE_BEST. Entries that score 0
 * are out; if all are, it gives -ENODATA and leaves the sentence to the caller.
 */
int gid_search(struct verbsd *connection, verbsd_context context, uint8_t port, int table_length,
               int (*score)(const struct ibv_gid_entry *entry, const void *wanted),
               const void *wanted, struct ibv_gid_entry *best);

static inline bool gid_is_ipv4(const union ibv_gid *gid)
{
    return IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)gid->raw);
}
