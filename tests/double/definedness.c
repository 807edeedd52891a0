/*
 * Valgrind reports undefined bytes that go to a socket, but not those that are stored in shared
 * memory. These wrappers show it each completion, and each mapping as the daemon leaves it.
 */
#include "daemon/datapath/cq_ring.h"

#include <sys/mman.h>
#include <valgrind/memcheck.h>

/* Larger ones are sparse, and would take minutes. */
#define LARGEST_CHECKED (4U << 20)

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
__typeof__(cq_ring_put) __real_cq_ring_put, __wrap_cq_ring_put;
__typeof__(munmap) __real_munmap, __wrap_munmap;

bool __wrap_cq_ring_put(struct cq *cq, const struct ring_completion *completion, bool solicited)
{
    VALGRIND_CHECK_MEM_IS_DEFINED(completion, sizeof(*completion));
    return __real_cq_ring_put(cq, completion, solicited);
}

int __wrap_munmap(void *address, size_t length)
{
    char bits;

    /* A range that was only reserved has no bits to get. */
    if (length <= LARGEST_CHECKED && VALGRIND_GET_VBITS(address, &bits, 1) == 1)
        VALGRIND_CHECK_MEM_IS_DEFINED(address, length);
    return __real_munmap(address, length);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
