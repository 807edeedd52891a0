/* Makes each mistake that `verbsctl run --explain` tells of. */
#include "tests/compat/loopback.h"

#include <errno.h>
#include <unistd.h>

int main(void)
{
    struct loopback loopback;
    struct ibv_send_wr request, *bad;
    struct ibv_context *other;
    struct ibv_sge source;

    loopback_open(&loopback);
    request = loopback_write(&loopback, &source, 1);
    source.lkey = 0xbad;
    assert_int_equal(ibv_post_send(loopback.sender, &request, &bad), 0);
    assert_int_equal(loopback_wait(&loopback).status, IBV_WC_LOC_PROT_ERR);
    assert_int_equal(ibv_dealloc_pd(loopback.pd), EBUSY);

    other = open_test_device();
    assert_non_null(ibv_alloc_pd(other));
    assert_int_equal(ibv_close_device(other), 0);
    _exit(0);
}
