#include "tests/compat/loopback.h"

#include "tests/harness/connect.h"
#include "util/macros.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GID_INDEX 1
#define ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)
#define DEADLINE_NS (60 * NS_PER_S)

struct ibv_context *open_test_device(void)
{
    const char *name = getenv("VERBSD_TEST_DEVICE") ?: "soft0";
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = NULL;

    for (size_t i = 0; devices && devices[i]; i++)
        if (strcmp(ibv_get_device_name(devices[i]), name) == 0)
            context = ibv_open_device(devices[i]);
    ibv_free_device_list(devices);
    assert_non_null(context);
    return context;
}

static struct ibv_qp *create_qp(const struct loopback *loopback)
{
    struct ibv_qp_init_attr_ex init = {
        .send_cq = loopback->cq,
        .recv_cq = loopback->cq,
        .cap = {LOOPBACK_DEPTH, LOOPBACK_DEPTH, 1, 1, 0},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = loopback->pd,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
    };
    struct ibv_qp *qp = ibv_create_qp_ex(loopback->context, &init);

    assert_non_null(qp);
    return qp;
}

void loopback_open(struct loopback *loopback)
{
    loopback->context = open_test_device();
    loopback->pd = ibv_alloc_pd(loopback->context);
    assert_non_null(loopback->pd);
    loopback->memory = calloc(1, LOOPBACK_BYTES);
    loopback->mr = ibv_reg_mr(loopback->pd, loopback->memory, LOOPBACK_BYTES, ACCESS);
    assert_non_null(loopback->mr);
    loopback->channel = ibv_create_comp_channel(loopback->context);
    assert_non_null(loopback->channel);
    loopback->cq = ibv_create_cq(loopback->context, 100, loopback, loopback->channel, 0);
    assert_non_null(loopback->cq);
    loopback->sender = create_qp(loopback);
    loopback->receiver = create_qp(loopback);
    assert_int_equal(
        connect_ibv_qp(loopback->sender, loopback->receiver->qp_num, GID_INDEX, IBV_MTU_1024), 0);
    assert_int_equal(
        connect_ibv_qp(loopback->receiver, loopback->sender->qp_num, GID_INDEX, IBV_MTU_1024), 0);
}

#define DESTROY(function, object) assert_int_equal((object) ? function(object) : 0, 0)

void loopback_close(struct loopback *loopback)
{
    DESTROY(ibv_destroy_qp, loopback->sender);
    DESTROY(ibv_destroy_qp, loopback->receiver);
    DESTROY(ibv_destroy_cq, loopback->cq);
    DESTROY(ibv_destroy_comp_channel, loopback->channel);
    DESTROY(ibv_dereg_mr, loopback->mr);
    DESTROY(ibv_dealloc_pd, loopback->pd);
    DESTROY(ibv_close_device, loopback->context);
    free(loopback->memory);
}

struct ibv_send_wr loopback_write(const struct loopback *loopback, struct ibv_sge *source,
                                  size_t offset)
{
    *source = (struct ibv_sge){(uintptr_t)loopback->memory, 1, loopback->mr->lkey};
    return (struct ibv_send_wr){
        .wr_id = offset,
        .sg_list = source,
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {(uintptr_t)loopback->memory + offset, loopback->mr->rkey},
    };
}

void loopback_post_write(const struct loopback *loopback, size_t offset)
{
    struct ibv_sge source;
    struct ibv_send_wr request = loopback_write(loopback, &source, offset), *bad;

    assert_int_equal(ibv_post_send(loopback->sender, &request, &bad), 0);
}

struct ibv_wc loopback_wait(const struct loopback *loopback)
{
    uint64_t deadline = monotonic_ns() + DEADLINE_NS;
    struct ibv_wc completion;
    int count;

    while ((count = ibv_poll_cq(loopback->cq, 1, &completion)) == 0 && monotonic_ns() < deadline)
        usleep(100);
    assert_int_equal(count, 1);
    return completion;
}
