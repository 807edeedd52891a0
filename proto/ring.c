#include "proto/ring.h"

uint32_t ring_purge(const struct ring *ring, uint32_t head, uint32_t qp_num)
{
    uint32_t tail = head, kept;

    while (tail - head < ring->entries && ring_peek(ring, tail))
        tail++;
    /* The producer owns everything from `tail` on, so survivors move towards it. */
    for (kept = tail; tail != head;) {
        const struct ring_completion *completion = ring_entry(ring, --tail);

        if (completion->qp_num != qp_num && --kept != tail)
            ring_put_completion(ring, kept, completion);
    }
    return kept;
}

void ring_move(const struct ring *to, const struct ring *from, uint32_t head, uint32_t tail)
{
    for (; head != tail; head++)
        ring_put_completion(to, head, ring_entry(from, head));
}
