/* States, events and lifetimes of QPs and what they use. */
#include "daemon/device/software/numbers.h"
#include "tests/harness/connect.h"
#include "tests/unit/soft/rig.h"

#include <fcntl.h>

static const union ibv_gid group = {.raw = {0xff, 0x12, [15] = 1}};

static struct request make_datagram(struct end *end, struct ibv_ah_attr route, uint32_t qp_num,
                                    uint32_t length)
{
    struct request request = make_request(end, end, IBV_WR_SEND, length);

    assert_ok(ops->create_ah(end->pd, &route, &request.wr.ud.ah, &error));
    request.wr.ud.remote_qpn = qp_num;
    request.wr.ud.remote_qkey = QKEY;
    return request;
}

static void a_refused_modify_names_its_cause_and_changes_nothing(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC);
    unsigned mask = required_mask(IBV_QPT_RC, IBV_QPS_RTR) & ~IBV_QP_MIN_RNR_TIMER;
    struct ibv_qp_attr attr;

    assert_refused(move_to(a, IBV_QPS_RTS), EINVAL, "from RESET to RTS");
    bring_up(a, a, IBV_QPS_INIT);
    a->attr.qp_state = IBV_QPS_RTR;
    assert_refused(ops->modify_qp(a->qp, &a->attr, mask, &error), EINVAL,
                   "INIT to RTR needs IBV_QP_MIN_RNR_TIMER");
    mask |= IBV_QP_MIN_RNR_TIMER;
    assert_refused(ops->modify_qp(a->qp, &a->attr, mask | IBV_QP_QKEY, &error), EINVAL,
                   "does not take IBV_QP_QKEY");
    a->attr.min_rnr_timer = 32;
    assert_refused(ops->modify_qp(a->qp, &a->attr, mask, &error), EINVAL, "min_rnr_timer is 32");
    assert_ok(ops->query_qp(a->qp, &attr, &error));
    assert_int_equal(attr.qp_state, IBV_QPS_INIT);
    assert_int_equal(attr.dest_qp_num, 0);
}

static void sqd_drains_earlier_sends_and_holds_later_ones(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(BOB, IBV_QPT_RC);
    struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};

    connect_ends(a, b);
    post_simple(a, b, IBV_WR_SEND, 8);
    assert_ok(ops->modify_qp(a->qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY, &error));
    post_simple(a, b, IBV_WR_RDMA_WRITE, 8);
    expect_nothing(a);
    assert_int_equal(a->events[IBV_EVENT_SQ_DRAINED], 0);
    assert_refused(move_to(a, IBV_QPS_RTS), EINVAL, "1 more request has drained");
    post_receive(b, 1, 0, 8);
    expect(a, IBV_WC_SUCCESS);
    expect_nothing(a);
    assert_int_equal(a->events[IBV_EVENT_SQ_DRAINED], 1);
    assert_ok(move_to(a, IBV_QPS_RTS));
    assert_int_equal(expect(a, IBV_WC_SUCCESS).wc.opcode, IBV_WC_RDMA_WRITE);
}

static void sqe_flushes_sends_and_keeps_receiving(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_UC), *b = new_end(BOB, IBV_QPT_UC);

    connect_ends(a, b);
    post_receive(a, 1, 0, 8);
    assert_ok(ops->post_failure(a->qp, 5, IBV_WC_LOC_QP_OP_ERR, "100%s wrong"));
    ops->ring_send(a->qp);
    assert_string_equal(expect(a, IBV_WC_LOC_QP_OP_ERR).reason, "100%s wrong");
    assert_int_equal(state_of(a), IBV_QPS_SQE);
    post_simple(b, a, IBV_WR_SEND, 8);
    assert_int_equal(expect(a, IBV_WC_SUCCESS).wc.opcode, IBV_WC_RECV);
    post_simple(a, b, IBV_WR_SEND, 8);
    assert_ok(move_to(a, IBV_QPS_RTS));
    post_simple(a, b, IBV_WR_SEND, 8);
    expect(a, IBV_WC_WR_FLUSH_ERR);
    expect(a, IBV_WC_SUCCESS);
}

static void sqd_drains_sends_that_are_left_from_sqe(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_UC);
    struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};

    bring_up(a, a, IBV_QPS_RTS);
    post_simple(a, a, IBV_WR_SEND, BUFFER_SIZE + 1);
    expect(a, IBV_WC_LOC_PROT_ERR);
    post_simple(a, a, IBV_WR_SEND, 8);
    assert_ok(move_to(a, IBV_QPS_RTS));
    assert_ok(ops->modify_qp(a->qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY, &error));
    expect(a, IBV_WC_WR_FLUSH_ERR);
    assert_int_equal(a->events[IBV_EVENT_SQ_DRAINED], 1);
    assert_ok(move_to(a, IBV_QPS_RTS));
}

static void a_datagram_that_does_not_fit_leaves_its_receiver_up(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_UD), *b = new_end(BOB, IBV_QPT_UD);
    struct request request = make_datagram(a, a->attr.ah_attr, b->qp->qp_num, 8);

    connect_ends(a, b);
    post_receive(b, 1, 0, 47);
    post_receive(b, 2, 0, 48);
    post(a, request);
    post(a, request);
    assert_ok(ops->destroy_ah(request.wr.ud.ah, &error));
    assert_says(expect(b, IBV_WC_LOC_LEN_ERR).reason, "GRH");
    assert_int_equal(expect(b, IBV_WC_SUCCESS).wc.byte_len, 48);
    expect(a, IBV_WC_SUCCESS);
}

static void multicast_reaches_each_member_once(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_UD), *b = new_end(BOB, IBV_QPT_UD);
    struct ibv_ah_attr route = {.grh.dgid = group, .dlid = 0xc001, .is_global = 1, .port_num = 1};

    connect_ends(a, b);
    assert_ok(ops->attach_mcast(b->qp, &group, 0xc001, &error));
    assert_ok(ops->attach_mcast(b->qp, &group, 0xc001, &error));
    assert_refused(ops->detach_mcast(a->qp, &group, 0xc001, &error), EINVAL, "not attached");
    b->receives_in_ring = 2;
    fill(a->buffer, 8, 0);
    post(a, make_datagram(a, route, 0xffffff, 8));
    assert_int_equal(expect(b, IBV_WC_SUCCESS).wc.wc_flags, IBV_WC_GRH);
    assert_memory_equal(b->buffer + offsetof(struct ibv_grh, dgid), &group, sizeof(group));
    assert_memory_equal(b->buffer + sizeof(struct ibv_grh), a->buffer, 8);
    expect_nothing(b);
}

static void a_multicast_that_fails_its_own_sender_reaches_the_rest(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_UD), *b = new_end(BOB, IBV_QPT_UD);
    struct ibv_ah_attr route = {.grh.dgid = group, .dlid = 0xc001, .is_global = 1, .port_num = 1};
    struct address_space space = {.fd = open("/proc/self/mem", O_RDWR | O_CLOEXEC)};
    struct device_mr_attr by_address = {a->buffer, BUFFER_SIZE, a->iova, ALL_RIGHTS, &space};

    connect_ends(a, b);
    assert_ok(ops->reg_mr(a->pd, &by_address, &a->mr, &error));
    assert_ok(ops->attach_mcast(a->qp, &group, 0xc001, &error));
    assert_ok(ops->attach_mcast(b->qp, &group, 0xc001, &error));
    post_receive(a, 1, BUFFER_SIZE, KIB);
    post_receive(b, 1, 0, KIB);
    fill(a->buffer, 100, 0);
    post(a, make_datagram(a, route, 0xffffff, 100));
    expect(a, IBV_WC_LOC_PROT_ERR);
    expect(b, IBV_WC_SUCCESS);
    assert_memory_equal(b->buffer + sizeof(struct ibv_grh), a->buffer, 100);
    close(space.fd);
}

static void an_overrun_fails_the_qp(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC);

    bring_up(a, a, IBV_QPS_RTS);
    a->completions.room = 2;
    for (unsigned i = 0; i < 5; i++)
        post_simple(a, a, IBV_WR_RDMA_WRITE, 8);
    settle();
    assert_int_equal(a->events[IBV_EVENT_QP_FATAL], 1);
    assert_int_equal(state_of(a), IBV_QPS_ERR);
    expect(a, IBV_WC_SUCCESS);
    expect(a, IBV_WC_SUCCESS);
    post_simple(a, a, IBV_WR_RDMA_WRITE, 8);
    expect_nothing(a);
}

static void a_completion_says_whether_it_was_solicited(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = new_end(BOB, IBV_QPT_RC);
    struct request request = make_request(a, b, IBV_WR_SEND, 8);

    connect_ends(a, b);
    b->receives_in_ring = 2;
    post(a, request);
    assert_false(expect(b, IBV_WC_SUCCESS).solicited);
    request.wr.flags |= IBV_SEND_SOLICITED;
    post(a, request);
    assert_true(expect(b, IBV_WC_SUCCESS).solicited);
}

static void the_srq_limit_counts_receives_still_in_the_ring(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_RC), *b = open_end(BOB);

    add_srq(b);
    add_qp(b, IBV_QPT_RC);
    connect_ends(a, b);
    b->receives_in_ring = 5;
    assert_ok(ops->set_srq_limit(b->srq, 3, &error));
    for (unsigned left = 5; left-- > 0;) {
        post_simple(a, b, IBV_WR_SEND, 8);
        expect(b, IBV_WC_SUCCESS);
        assert_int_equal(b->events[IBV_EVENT_SRQ_LIMIT_REACHED], left < 3);
    }
}

static void a_domain_and_its_target_last_until_the_last_holder(void **state)
{
    struct end *maker = open_end(BOB), *heir = open_end(BOB), *outsider = open_end(BOB);
    struct end *a = new_end(ALICE, IBV_QPT_XRC_SEND);
    struct device_xrcd_attr file = {.oflags = O_CREAT | O_EXCL, .file_inode = 1};
    struct device_xrcd *xrcd;

    join_domain(maker, 1);
    join_domain(heir, 1);
    join_domain(outsider, 2);
    add_qp(maker, IBV_QPT_XRC_RECV);
    add_srq(heir);
    connect_ends(a, maker);
    assert_refused(ops->open_qp(outsider->xrcd, maker->qp->qp_num, outsider, &outsider->qp, &error),
                   EINVAL, "no target QP");
    assert_ok(ops->open_qp(heir->xrcd, maker->qp->qp_num, heir, &heir->qp, &error));
    close_end(maker);

    post_receive(heir, 1, 0, 8);
    post_simple(a, heir, IBV_WR_SEND, 8);
    assert_int_equal(expect(heir, IBV_WC_SUCCESS).wc.qp_num, heir->qp->qp_num);
    assert_refused(ops->open_xrcd(a->context, &file, &xrcd, &error), EINVAL, "O_EXCL");
    close_end(heir);
    file.oflags = 0;
    assert_refused(ops->open_xrcd(a->context, &file, &xrcd, &error), EAGAIN, "O_CREAT");
}

/* The sanitizers see whatever stays behind, or is used afterwards. */
static void closing_a_context_takes_its_pending_work_along(void **state)
{
    struct end *a = new_end(ALICE, IBV_QPT_UD), *b = new_end(BOB, IBV_QPT_RC);
    struct request bind = {
        .wr = {.opcode = IBV_WR_BIND_MW, .bind = {.mr = a->mr, .addr = a->iova, .length = 8}}};

    assert_ok(ops->attach_mcast(a->qp, &group, 0xc001, &error));
    assert_ok(ops->post_failure(a->qp, 1, IBV_WC_LOC_QP_OP_ERR, "never polled"));
    ops->ring_send(a->qp);
    add_qp(a, IBV_QPT_RC);
    a->attr.rnr_retry = 3;
    connect_ends(a, b);
    assert_ok(ops->alloc_mw(a->pd, IBV_MW_TYPE_1, &bind.wr.bind.mw, &error));
    post(a, bind);
    post_simple(a, b, IBV_WR_SEND, 8);
    settle();
    assert_int_not_equal(deadline_ns, UINT64_MAX);
    post_simple(a, b, IBV_WR_SEND, 8);
    close_end(a);
    post_receive(b, 1, 0, 8);
    assert_false(step());
    assert_int_equal(deadline_ns, UINT64_MAX);
}

static void numbers_rotate_and_skip_those_in_use(void **state)
{
    struct numbers numbers = {0};
    int object;

    for (uint32_t number = NUMBER_FIRST; number < 1000; number++)
        assert_int_equal(numbers_add(&numbers, &object), number);
    numbers_remove(&numbers, 700);
    assert_null(numbers_find(&numbers, 700));
    assert_null(numbers_find(&numbers, 1 << 24 | 701));
    numbers.latest = NUMBER_LAST - 1;
    assert_int_equal(numbers_add(&numbers, &object), NUMBER_LAST);
    numbers_remove(&numbers, NUMBER_LAST);
    assert_int_equal(numbers_add(&numbers, &object), 700);
    for (uint32_t number = NUMBER_FIRST; number < 1000; number++)
        numbers_remove(&numbers, number);
    assert_null(numbers.branches[0]);
    assert_int_equal(numbers_add(&numbers, &object), 701);
    numbers_remove(&numbers, 701);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_refused_modify_names_its_cause_and_changes_nothing),
        RIG_TEST(sqd_drains_earlier_sends_and_holds_later_ones),
        RIG_TEST(sqe_flushes_sends_and_keeps_receiving),
        RIG_TEST(sqd_drains_sends_that_are_left_from_sqe),
        RIG_TEST(a_datagram_that_does_not_fit_leaves_its_receiver_up),
        RIG_TEST(multicast_reaches_each_member_once),
        RIG_TEST(a_multicast_that_fails_its_own_sender_reaches_the_rest),
        RIG_TEST(an_overrun_fails_the_qp),
        RIG_TEST(a_completion_says_whether_it_was_solicited),
        RIG_TEST(the_srq_limit_counts_receives_still_in_the_ring),
        RIG_TEST(a_domain_and_its_target_last_until_the_last_holder),
        RIG_TEST(closing_a_context_takes_its_pending_work_along),
        RIG_TEST(numbers_rotate_and_skip_those_in_use),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
