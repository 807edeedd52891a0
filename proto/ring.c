#include "proto/ring.h"

#include <stdlib.h>

static int compare_numbers(const void *left, const void *right)
{
    uint32_t first = *(const uint32_t *)left, second = *(const uint32_t *)right;

    return (first > second) - (first < second);
}

uint32_t ring_purge(const struct ring *ring, uint32_t head, uint32_t *qp_nums, size_t count,
                    void (*on_drop)(void *user, const struct ring_completion *), void *user)
{
    uint32_t tail = head, kept;

    qsort(qp_nums, count, sizeof(*qp_nums), compare_numbers);
    while (tail - head < ring->entries && ring_peek(ring, tail))
        tail++;
    /* The producer owns everything from `tail` on, so survivors move towards it. */
    for (kept = tail; tail != head;) {
        const struct ring_completion *completion = ring_entry(ring, --tail);

        if (!bsearch(&completion->qp_num, qp_nums, count, sizeof(*qp_nums), compare_numbers)) {
            if (--kept != tail)
                ring_put_completion(ring, kept, completion);
        } else if (on_drop) {
            on_drop(user, completion);
        }
    }
    return kept;
}

void ring_move(const struct ring *to, const struct ring *from, uint32_t head, uint32_t tail)
{
    for (; head != tail; head++)
        ring_put_completion(to, head, ring_entry(from, head));
}
