/* Calls and layouts of rdma-core 64, written out so that older headers are enough. */
#include "tests/compat/cases.h"

#include <string.h>
#include <unistd.h>

enum {
    IOVA = 1,
    ADDR = 2,
    FD = 4,
    FD_OFFSET = 8,
    DMAH = 16
};

/* As in rdma-core 59, which has no `buf` at its end. */
struct registration {
    size_t length;
    int access;
    uint64_t comp_mask, iova;
    void *addr;
    int fd;
    uint64_t fd_offset;
    void *dmah;
};

char *alloc_buf(struct ibv_pd *pd, size_t size, void **buf) __asm__("ibv_alloc_buf");
void free_buf(void *buf) __asm__("ibv_free_buf");
int export_buf(void *buf) __asm__("ibv_export_buf_dmabuf_fd");
struct ibv_mr *reg_buf_mr(struct ibv_pd *pd, void *buf, void *addr, size_t length,
                          int access) __asm__("ibv_reg_buf_mr");
struct ibv_mr *reg_mr_ex(struct ibv_pd *pd, struct registration *attr) __asm__("ibv_reg_mr_ex");

static void a_buffer_is_registered_within_its_bounds(void **state)
{
    struct ibv_pd *other = ibv_alloc_pd(pair.context);
    void *buf;
    char *memory = alloc_buf(pair.pd, 100, &buf);
    struct ibv_mr *mr;

    assert_non_null(memory);
    assert_int_equal((uintptr_t)memory % getpagesize(), 0);
    memory[99] = 0;
    mr = reg_buf_mr(pair.pd, buf, memory + 10, 90, WRITABLE);
    assert_non_null(mr);
    expect_write(mr, (uintptr_t)memory + 99, memory + 99);
    assert_null_with(reg_buf_mr(pair.pd, buf, memory + 10, 91, 0), EINVAL);
    assert_null_with(reg_buf_mr(pair.pd, buf, pair.memory, 1, 0), EINVAL);
    assert_null_with(reg_buf_mr(other, buf, memory, 1, 0), EINVAL);
    assert_int_equal(export_buf(buf), -1);
    assert_int_equal(errno, ENODATA);
    assert_int_equal(ibv_dereg_mr(mr), 0);
    assert_int_equal(ibv_dealloc_pd(other), 0);
    free_buf(buf);
}

static void extended_registration_heeds_its_mask(void **state)
{
    char *place = pair.memory + 8;
    struct registration attr = {1, WRITABLE, .iova = (uintptr_t)place + (1 << 20), .addr = place};

    for (attr.comp_mask = ADDR; attr.comp_mask <= (ADDR | IOVA); attr.comp_mask++) {
        struct ibv_mr *mr = reg_mr_ex(pair.pd, &attr);

        assert_non_null(mr);
        expect_write(mr, attr.comp_mask & IOVA ? attr.iova : (uintptr_t)place, place);
        assert_int_equal(ibv_dereg_mr(mr), 0);
    }
    attr.comp_mask = IOVA;
    assert_null_with(reg_mr_ex(pair.pd, &attr), EINVAL);
    attr.comp_mask = ADDR | FD;
    assert_null_with(reg_mr_ex(pair.pd, &attr), EINVAL);
    attr.comp_mask = FD | FD_OFFSET | IOVA;
    assert_null_with(reg_mr_ex(pair.pd, &attr), EOPNOTSUPP);
    attr.comp_mask = ADDR | DMAH;
    assert_null_with(reg_mr_ex(pair.pd, &attr), EOPNOTSUPP);
}

static void a_flush_fails_its_batch(void **state)
{
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(pair.sender);
    size_t offset = offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof(qp->wr_atomic_write);
    void (*wr_flush)(struct ibv_qp_ex *, uint32_t, uint64_t, size_t, uint8_t, uint8_t);

    memcpy(&wr_flush, (char *)qp + offset, sizeof(wr_flush));
    ibv_wr_start(qp);
    wr_flush(qp, pair.mr->rkey, (uintptr_t)pair.memory, 1, 1, 0);
    assert_int_equal(ibv_wr_complete(qp), EOPNOTSUPP);
    expect_write(pair.mr, (uintptr_t)pair.memory + 1, pair.memory + 1);
}

static void longer_attributes_end_in_zeroes(void **state)
{
    struct verbs_context *context = verbs_get_ctx(pair.context);
    union {
        struct ibv_port_attr port;
        struct ibv_device_attr_ex device;
        unsigned char bytes[1024];
    } attr;

    memset(&attr, 0xff, sizeof(attr));
    assert_int_equal(context->query_port(pair.context, 1, &attr.port, sizeof(attr)), 0);
    assert_int_equal(attr.port.state, IBV_PORT_ACTIVE);
    for (size_t i = sizeof(attr.port); i < sizeof(attr); i++)
        assert_int_equal(attr.bytes[i], 0);

    memset(&attr, 0xff, sizeof(attr));
    assert_int_equal(context->query_device_ex(pair.context, NULL, &attr.device, sizeof(attr)), 0);
    assert_int_equal(attr.device.orig_attr.phys_port_cnt, 1);
    for (size_t i = sizeof(attr.device); i < sizeof(attr); i++)
        assert_int_equal(attr.bytes[i], 0);
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(a_buffer_is_registered_within_its_bounds),
        CASE(extended_registration_heeds_its_mask),
        CASE(a_flush_fails_its_batch),
        CASE(longer_attributes_end_in_zeroes),
    };

    return cmocka_run_group_tests(cases, NULL, NULL);
}
