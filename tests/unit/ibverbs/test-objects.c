/* What creating and destroying asks of libibverbs, and how its failures are reported. */
#include "tests/unit/ibverbs/rig.h"

#include <fcntl.h>
#include <sys/resource.h>

static void every_error_convention_becomes_a_negative_errno(void **state)
{
    static const struct {
        int returned, error_number, code;
        const char *words;
    } cases[] = {
        {ENOMEM, 0, ENOMEM, "nic0 cannot resize the CQ to 8 entries: the device or the host is"},
        {-ENOMEM, EBADF, ENOMEM, "out of resources"},
        {-1, EAGAIN, EAGAIN, "rdma cgroup"},
        {-1, 0, EINVAL, "refuses these values"},
        {524, 0, EOPNOTSUPP, "does not support"},
    };
    struct device_pd *pd;

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        errno = ENOTTY; /* left over from elsewhere */
        rig_fail_next("resize_cq", cases[i].returned, cases[i].error_number);
        assert_refused(rig.ops->resize_cq(rig.cq, 8, &rig.error), cases[i].code, cases[i].words);
    }
    rig_fail_next("alloc_pd", -1, EIO);
    assert_refused(rig.ops->alloc_pd(rig.context, &pd, &rig.error), EIO, "removed");
}

static void registration_names_the_memlock_limit(void **state)
{
    struct device_mr_attr attr = {(void *)REGION_IOVA, 1 << 20, REGION_IOVA, 0};
    struct device_mr *mr;
    struct rlimit limit;

    assert_ok(getrlimit(RLIMIT_MEMLOCK, &limit));
    limit.rlim_cur = 0;
    assert_ok(setrlimit(RLIMIT_MEMLOCK, &limit));
    rig_fail_next("reg_mr_iova2", -1, ENOMEM);
    assert_refused(rig.ops->reg_mr(rig.pd, &attr, &mr, &rig.error), ENOMEM,
                   "the daemon's memlock limit of 0 bytes");
}

static void regions_are_registered_under_their_iova(void **state)
{
    rig_region(rig.pd, 64, IBV_ACCESS_RELAXED_ORDERING | IBV_ACCESS_HUGETLB);
    assert_int_equal(verbs.iova, REGION_IOVA);
    assert_int_equal(verbs.access, IBV_ACCESS_RELAXED_ORDERING);
}

static void what_is_not_offered_never_reaches_the_device(void **state)
{
    struct device_cq_attr timed = {.cqe = 1, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
    struct ibv_qp_attr attr = {.qkey = 0x80010000, .qp_state = 256, .port_num = 2};
    struct ibv_ah_attr address = {.port_num = 1, .is_global = 1, .grh.flow_label = 1 << 20};
    struct error *error = &rig.error;
    struct device_cq *cq;
    struct device_ah *ah;

    assert_refused(rig.ops->create_cq(rig.context, &timed, NULL, &cq, error), EOPNOTSUPP, "timest");
    assert_refused(rig.ops->resize_cq(rig.cq, 1U << 31, error), EINVAL, "1 to 1024 entries");
    assert_refused(rig.ops->modify_qp(rig.qp, &attr, IBV_QP_CAP, error), EOPNOTSUPP, "IBV_QP_CAP");
    assert_refused(rig.ops->modify_qp(rig.qp, &attr, IBV_QP_QKEY, error), EPERM, "privileged");
    assert_refused(rig.ops->modify_qp(rig.qp, &attr, IBV_QP_STATE, error), EINVAL,
                   "not a QP state");
    assert_refused(rig.ops->modify_qp(rig.qp, &attr, IBV_QP_PORT, error), EINVAL, "no port 2");
    assert_refused(rig.ops->create_ah(rig.pd, &address, &ah, error), EINVAL, "flow label");
    assert_calls("");
}

static void refused_destroy_leaves_the_object_whole(void **state)
{
    struct ibv_sge sge = {REGION_IOVA, 8, rig.mr->lkey};

    rig_fail_next("dereg_mr", EINVAL, 0);
    assert_refused(rig.ops->dereg_mr(rig.mr, &rig.error), EBUSY, "window is still bound");
    rig_fail_next("destroy_qp", EBUSY, 0);
    assert_refused(rig.ops->destroy_qp(rig.qp, &rig.error), EBUSY, "still in use");
    rig_post(&(struct device_send_wr){.opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1});
    assert_memory_equal(verbs.work[0].sges, &sge, sizeof(sge));
}

static void timestamps_come_from_an_extended_cq(void **state)
{
    struct device_cq_attr attr = {.cqe = 8, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
    struct device_wc completions[4];
    struct device_cq *cq;

    assert_ok(rig.ops->create_cq(rig.context, &attr, NULL, &cq, &rig.error));
    assert_int_equal(rig.ops->poll_cq(cq, 4, completions), 0);
    assert_calls("create_cq start_poll ");
    for (uint64_t id = 0; id < 3; id++)
        rig_complete(id, IBV_WC_SUCCESS);
    assert_int_equal(rig.ops->poll_cq(cq, 2, completions), 2);
    assert_int_equal(rig.ops->poll_cq(cq, 2, completions + 2), 1);
    assert_calls("start_poll end_poll start_poll end_poll ");
    for (uint64_t id = 0; id < 3; id++)
        assert_int_equal(completions[id].timestamp, DOUBLE_TIMESTAMP + id);
}

static struct device_xrcd *open_domain(int fd, int oflags)
{
    struct device_xrcd_attr attr = {.fd = fd, .oflags = oflags};
    struct device_xrcd *xrcd;

    assert_ok(rig.ops->open_xrcd(rig.context, &attr, &xrcd, &rig.error));
    return xrcd;
}

static void xrc_domain_gets_its_file_and_flags(void **state)
{
    struct device_xrcd *xrcd = open_domain(42, O_CREAT | O_EXCL | O_RDWR);

    assert_int_equal(verbs.xrcd_attr.comp_mask, IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS);
    assert_int_equal(verbs.xrcd_attr.fd, 42);
    assert_int_equal(verbs.xrcd_attr.oflags, O_CREAT | O_EXCL);
    assert_ok(rig.ops->close_xrcd(xrcd, &rig.error));
    assert_calls("open_xrcd close_xrcd ");
    open_domain(-1, O_CREAT);
    assert_int_equal(verbs.xrcd_attr.fd, -1);
}

static void xrc_domain_failures_name_the_flag(void **state)
{
    struct device_xrcd_attr attr = {.fd = 42};
    struct device_xrcd *xrcd;

    rig_fail_next("open_xrcd", -1, EAGAIN);
    assert_refused(rig.ops->open_xrcd(rig.context, &attr, &xrcd, &rig.error), EAGAIN, "O_CREAT");
    attr.oflags = O_CREAT | O_EXCL;
    rig_fail_next("open_xrcd", -1, 0); /* as mlx5 may */
    assert_refused(rig.ops->open_xrcd(rig.context, &attr, &xrcd, &rig.error), EINVAL, "O_EXCL");
}

static void xrc_srq_has_a_domain_a_cq_and_a_number(void **state)
{
    struct device_srq_attr attr = {rig.pd, open_domain(-1, O_CREAT), rig.cq, {.max_wr = 8}};
    struct device_srq *srq;

    rig_fail_next("get_srq_num", EOPNOTSUPP, 0);
    assert_refused(rig.ops->create_srq(&attr, NULL, &srq, &rig.error), EOPNOTSUPP, "SRQ");
    assert_calls("open_xrcd create_srq get_srq_num destroy_srq ");

    assert_ok(rig.ops->create_srq(&attr, NULL, &srq, &rig.error));
    assert_int_equal(srq->srq_num, DOUBLE_SRQ_NUMBER);
    assert_int_equal(verbs.srq_attr.comp_mask, IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                   IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ);
    assert_int_equal(verbs.srq_attr.srq_type, IBV_SRQT_XRC);
    assert_ptr_equal(verbs.srq_attr.xrcd, verbs.xrcd);
    assert_ptr_equal(verbs.srq_attr.cq, verbs.cq);
    assert_ptr_equal(verbs.srq_attr.pd, verbs.pd);
}

static void xrc_target_can_be_opened_again(void **state)
{
    struct device_qp_attr attr = {.type = IBV_QPT_XRC_RECV, .xrcd = open_domain(-1, O_CREAT)};
    struct device_qp *target, *hold;

    assert_ok(rig.ops->create_qp(rig.context, &attr, NULL, &target, &rig.error));
    assert_int_equal(verbs.qp_attr.comp_mask, IBV_QP_INIT_ATTR_XRCD);
    assert_ptr_equal(verbs.qp_attr.xrcd, verbs.xrcd);

    assert_ok(rig.ops->open_qp(attr.xrcd, target->qp_num, &hold, &hold, &rig.error));
    assert_int_equal(verbs.open_attr.comp_mask,
                     IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE);
    assert_int_equal(verbs.open_attr.qp_type, IBV_QPT_XRC_RECV);
    assert_ptr_equal(verbs.open_attr.xrcd, verbs.xrcd);
    assert_int_equal(hold->qp_num, target->qp_num);

    assert_ok(rig.ops->destroy_qp(target, &rig.error));
    verbs.events[verbs.event_count++] =
        (struct ibv_async_event){.event_type = IBV_EVENT_COMM_EST, .element.qp = verbs.qp};
    assert_ok(rig.ops->read_events(rig.context));
    assert_ptr_equal(rig.event.user, &hold);

    rig_fail_next("open_qp", -1, EINVAL);
    assert_refused(rig.ops->open_qp(attr.xrcd, 99, NULL, &hold, &rig.error), EINVAL,
                   "no target QP 99");
}

static void closing_destroys_what_is_left_in_order(void **state)
{
    struct device_srq_attr attr = {rig.pd, open_domain(-1, O_CREAT), rig.cq, {.max_wr = 8}};
    struct device_srq *srq;
    struct device_mw *mw;

    assert_ok(rig.ops->create_srq(&attr, NULL, &srq, &rig.error));
    assert_ok(rig.ops->alloc_mw(rig.pd, IBV_MW_TYPE_1, &mw, &rig.error));
    verbs.calls[0] = '\0';
    rig.ops->close_context(rig.context);
    rig.context = NULL;
    assert_calls("dealloc_mw destroy_qp destroy_srq destroy_cq dereg_mr close_xrcd dealloc_pd "
                 "dereg_mr dealloc_pd destroy_comp_channel close_device ");
}

static void misplaced_regions_are_refused(void **state)
{
    struct device_mr_attr attr = {(void *)(REGION_IOVA + (1 << 20)), 2 << 20, REGION_IOVA};
    struct device_mr *mr;

    assert_int_equal(rig.ops->reg_mr(rig.pd, &attr, &mr, &rig.error), -EINVAL);
    assert_contains(rig.error.text, "differ modulo 0x200000");
    attr.length = 1 << 20;
    assert_ok(rig.ops->reg_mr(rig.pd, &attr, &mr, &rig.error));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        MLX5_TEST(misplaced_regions_are_refused),
        MLX5_TEST(every_error_convention_becomes_a_negative_errno),
        MLX5_TEST(registration_names_the_memlock_limit),
        MLX5_TEST(regions_are_registered_under_their_iova),
        RXE_TEST(what_is_not_offered_never_reaches_the_device),
        RXE_TEST(refused_destroy_leaves_the_object_whole),
        MLX5_TEST(timestamps_come_from_an_extended_cq),
        MLX5_TEST(xrc_domain_gets_its_file_and_flags),
        MLX5_TEST(xrc_domain_failures_name_the_flag),
        MLX5_TEST(xrc_srq_has_a_domain_a_cq_and_a_number),
        MLX5_TEST(xrc_target_can_be_opened_again),
        MLX5_TEST(closing_destroys_what_is_left_in_order),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
