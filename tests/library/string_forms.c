#include "tests/library/fixture.h"

#include <arpa/inet.h>

static char text[512];
static struct ibv_sge sges[] = {{0x1000, 16, 0x11}, {0x2000, 8, 0x22}};

static void names(void **state)
{
    assert_string_equal(verbsd_name(VERBSD_KINDS, VERBSD_KIND_QP), "qp");
    assert_string_equal(verbsd_name(VERBSD_WR_OPCODES, IBV_WR_RDMA_WRITE), "RDMA_WRITE");
    assert_string_equal(verbsd_name(VERBSD_WC_OPCODES, IBV_WC_RECV), "RECV");
    assert_string_equal(verbsd_name(VERBSD_WC_STATUSES, IBV_WC_LOC_PROT_ERR), "LOC_PROT_ERR");
    assert_string_equal(verbsd_name(VERBSD_QP_STATES, IBV_QPS_RTS), "RTS");
    assert_string_equal(verbsd_name(VERBSD_QP_TYPES, IBV_QPT_UD), "UD");
    assert_string_equal(verbsd_name(VERBSD_EVENT_TYPES, IBV_EVENT_CQ_ERR), "CQ_ERR");
    assert_string_equal(verbsd_name(VERBSD_PORT_STATES, IBV_PORT_ACTIVE), "ACTIVE");
    assert_string_equal(verbsd_name(VERBSD_QP_STATES, -1), "unknown");
    assert_string_equal(verbsd_name((enum verbsd_constants)99, 0), "unknown");
}

static void flags(void **state)
{
    assert_string_equal(verbsd_format_flags(VERBSD_ACCESS_FLAGS, 0, text, sizeof(text)), "0");
    assert_string_equal(
        verbsd_format_flags(VERBSD_SEND_FLAGS, IBV_SEND_FENCE | 0x4000, text, sizeof(text)),
        "IBV_SEND_FENCE|0x4000");
}

static void work_requests(void **state)
{
    struct verbsd_send_wr send = {.wr_id = 7,
                                  .sg_list = sges,
                                  .num_sge = 2,
                                  .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
                                  .send_flags = IBV_SEND_SIGNALED,
                                  .imm_data = htonl(0x1234),
                                  .remote_addr = 0x3000,
                                  .rkey = 0x33};
    struct ibv_recv_wr receive = {.wr_id = 8, .sg_list = sges, .num_sge = 1};

    assert_string_equal(verbsd_format_send_wr(&send, text, sizeof(text)),
                        "RDMA_WRITE_WITH_IMM wr_id=7 flags=IBV_SEND_SIGNALED "
                        "sge=0x1000+16,lkey=0x11 sge=0x2000+8,lkey=0x22 "
                        "remote_addr=0x3000 rkey=0x33 imm_data=0x1234");
    assert_string_equal(verbsd_format_recv_wr(&receive, text, sizeof(text)),
                        "RECV wr_id=8 sge=0x1000+16,lkey=0x11");
}

static void completions(void **state)
{
    struct ibv_wc completion = {.wr_id = 9,
                                .opcode = IBV_WC_RECV,
                                .byte_len = 24,
                                .invalidated_rkey = 0x44,
                                .qp_num = 5,
                                .wc_flags = IBV_WC_WITH_INV};

    assert_string_equal(verbsd_format_wc(&completion, text, sizeof(text)),
                        "RECV wr_id=9 status=SUCCESS qp_num=5 byte_len=24 flags=IBV_WC_WITH_INV "
                        "invalidated_rkey=0x44");
    completion.status = IBV_WC_WR_FLUSH_ERR;
    verbsd_format_wc(&completion, text, sizeof(text));
    assert_non_null(strstr(text, "status=WR_FLUSH_ERR qp_num=5 ("));
    assert_null(strstr(text, "byte_len"));
}

static void attributes_follow_their_mask(void **state)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR,
                               .path_mtu = IBV_MTU_1024,
                               .dest_qp_num = 17,
                               .timeout = 14,
                               .ah_attr = {.dlid = 1, .is_global = 1, .grh.sgid_index = 2}};
    unsigned mask = IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_AV | IBV_QP_DEST_QPN;

    inet_pton(AF_INET6, "::ffff:192.0.2.1", attr.ah_attr.grh.dgid.raw);
    assert_string_equal(verbsd_format_qp_attr(&attr, mask, text, sizeof(text)),
                        "qp_state=RTR path_mtu=1024 dlid=1 sl=0 dgid=::ffff:192.0.2.1 sgid_index=2 "
                        "dest_qp_num=17");
}

static void text_is_cut_at_every_size(void **state)
{
    struct ibv_recv_wr receive = {.sg_list = sges, .num_sge = 2};
    char whole[sizeof(text)];
    size_t length = strlen(verbsd_format_recv_wr(&receive, whole, sizeof(whole)));

    for (size_t size = 0; size <= length + 1; size++) {
        memset(text, '#', sizeof(text));
        verbsd_format_recv_wr(&receive, text, size);
        assert_int_equal(text[size], '#');
        if (size) {
            assert_int_equal(strlen(text), size - 1);
            assert_int_equal(strncmp(text, whole, size - 1), 0);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names),
        cmocka_unit_test(flags),
        cmocka_unit_test(work_requests),
        cmocka_unit_test(completions),
        cmocka_unit_test(attributes_follow_their_mask),
        cmocka_unit_test(text_is_cut_at_every_size),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
