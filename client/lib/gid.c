#include "client/lib/gid.h"

#include "client/lib/connection.h"

/* Tables have up to 1,024 entries, and fill from the front. */
#define LONGEST_GAP 32

int gid_search(struct verbsd *connection, verbsd_context context, uint8_t port, int table_length,
               int (*score)(const struct ibv_gid_entry *entry, const void *wanted),
               const void *wanted, struct ibv_gid_entry *best)
{
    int best_score = 0, gap = 0;

    for (int index = 0; index < table_length && best_score < GID_SCORE_BEST; index++) {
        struct ibv_gid_entry entry;
        int error = verbsd_query_gid(connection, context, port, index, &entry, sizeof(entry));

        /* A tenant may be refused some entries. */
        if (error && error != -ENODATA && error != -EACCES && error != -EPERM)
            return error;
        gap = error ? gap + 1 : 0;
        if (best_score && gap == LONGEST_GAP)
            break;
        if (!error && score(&entry, wanted) > best_score) {
            best_score = score(&entry, wanted);
            *best = entry;
        }
    }
    return best_score ? 0 : -ENODATA;
}
