/* What programs of cmocka cases share: each case gets a connected pair of its own. */
#pragma once

#include "tests/compat/loopback.h"

#include <errno.h>

#define assert_null_with(call, error)                                                              \
    do {                                                                                           \
        errno = 0;                                                                                 \
        assert_null(call);                                                                         \
        assert_int_equal(errno, error);                                                            \
    } while (0)

#define WRITABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

static struct loopback pair;

static inline int set_up(void **state)
{
    loopback_open(&pair);
    return 0;
}

static inline int tear_down(void **state)
{
    loopback_close(&pair);
    return 0;
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

/* Writes a byte to `iova` of the region, and expects it at `place`. */
static inline void expect_write(const struct ibv_mr *mr, uint64_t iova, const char *place)
{
    struct ibv_sge source;
    struct ibv_send_wr request = loopback_write(&pair, &source, 1), *bad;

    pair.memory[0] = (char)(*place + 1);
    source.length = 1;
    request.wr.rdma.remote_addr = iova;
    request.wr.rdma.rkey = mr->rkey;
    assert_int_equal(ibv_post_send(pair.sender, &request, &bad), 0);
    assert_int_equal(loopback_wait(&pair).status, IBV_WC_SUCCESS);
    assert_int_equal(*place, pair.memory[0]);
}
