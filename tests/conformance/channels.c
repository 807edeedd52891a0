/* Completion channels. */
#include "tests/conformance/suite.h"

#include <sys/epoll.h>

static void arm(struct peer *peer, bool solicited_only)
{
    OK(verbsd_req_notify_cq(peer->connection, peer->cq, solicited_only));
}

static void *expect_wake_up(struct peer *peer, verbsd_cq wanted)
{
    void *user_data;
    verbsd_cq cq;

    assert_true(is_readable(peer->channel.fd, PATIENCE_MS));
    OK(verbsd_get_cq_event(peer->connection, peer->channel, 0, &cq, &user_data));
    assert_int_equal(cq.id, wanted.id);
    return user_data;
}

static void expect_silence(struct peer *peer)
{
    verbsd_cq cq;

    let_device_work();
    assert_false(is_readable(peer->channel.fd, 0));
    GIVES(-EAGAIN, verbsd_get_cq_event(peer->connection, peer->channel, 0, &cq, NULL));
}

static int poll_one(struct peer *peer, uint64_t wr_id)
{
    struct ibv_wc wc;
    int count = verbsd_poll_cq(peer->connection, peer->cq, 1, &wc);

    assert_in_range(count, 0, 1);
    assert_true(count == 0 || (wc.wr_id == wr_id && wc.status == IBV_WC_SUCCESS));
    return count;
}

static uint64_t send_to_far(unsigned flags)
{
    uint64_t wr_id = receive(far, 0, 0);

    SUCCEEDS(near, post(near, 0, 0, WR(SEND, .send_flags = flags)));
    return wr_id;
}

CASE(the_descriptor_works_in_epoll)
{
    int epoll = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};

    connect_new(IBV_QPT_RC);
    assert_return_code(epoll_ctl(epoll, EPOLL_CTL_ADD, far->channel.fd, &event), errno);
    for (int i = 0; i < 3; i++) {
        uint64_t wr_id;

        arm(far, false);
        GIVES(0, epoll_wait(epoll, &event, 1, 0));
        wr_id = send_to_far(0);
        GIVES(1, epoll_wait(epoll, &event, 1, PATIENCE_MS));
        expect_wake_up(far, far->cq);
        GIVES(1, poll_one(far, wr_id));
    }
    close(epoll);
    OK(verbsd_ack_cq_events(far->connection, far->cq, 2));
    GIVES(-EINVAL, verbsd_ack_cq_events(far->connection, far->cq, 2));
    OK(verbsd_ack_cq_events(far->connection, far->cq, 1));
}

CASE(arming_is_for_one_event)
{
    connect_new(IBV_QPT_RC);
    exchange(near, far, 0, 8);
    expect_silence(far);
    arm(far, false);
    arm(far, false);
    expect_silence(far);
    exchange(near, far, 8, 8);
    exchange(near, far, 16, 8);
    expect_wake_up(far, far->cq);
    expect_silence(far);
    expect_silence(near);
}

CASE(solicited_only_waits_for_the_flag)
{
    uint64_t plain, solicited;

    connect_new(IBV_QPT_RC);
    arm(far, true);
    /* What does not wake can still be polled. */
    exchange(near, far, 0, 8);
    exchange(far, near, 8, 8);
    plain = send_to_far(0);
    expect_silence(far);
    solicited = send_to_far(IBV_SEND_SOLICITED);
    expect_wake_up(far, far->cq);
    GIVES(1, poll_one(far, plain));
    GIVES(1, poll_one(far, solicited));
    send_to_far(IBV_SEND_SOLICITED);
    expect_silence(far);
}

/* It returns once the receive's completion is in far's CQ, and the daemon has nothing to do. */
static uint64_t leave_unpolled(unsigned flags)
{
    uint64_t wr_id = send_to_far(flags);

    /* A resize first collects the device's completions, and what they count for must outlast it. */
    let_device_work();
    OK(verbsd_resize_cq(far->connection, far->cq, CQ_DEPTH));
    let_device_work();
    return wr_id;
}

CASE(arming_announces_an_unpolled_completion_once)
{
    uint64_t first, second;

    connect_new(IBV_QPT_RC);
    first = leave_unpolled(0);
    arm(far, false);
    expect_wake_up(far, far->cq);
    /* Or the loop that arms before it drains would get two events for each completion. */
    arm(far, false);
    expect_silence(far);
    second = send_to_far(0);
    expect_wake_up(far, far->cq);
    GIVES(1, poll_one(far, first));
    GIVES(1, poll_one(far, second));
}

CASE(arming_announces_what_came_since_the_last_event)
{
    uint64_t first;

    connect_new(IBV_QPT_RC);
    arm(far, false);
    first = send_to_far(0);
    expect_wake_up(far, far->cq);
    leave_unpolled(0);
    GIVES(1, poll_one(far, first));
    arm(far, false);
    expect_wake_up(far, far->cq);
}

CASE(solicited_arming_announces_an_unpolled_solicited_completion)
{
    connect_new(IBV_QPT_RC);
    for (int i = 0; i < 2; i++) {
        uint64_t wr_id = leave_unpolled(IBV_SEND_SOLICITED);

        arm(far, true);
        expect_wake_up(far, far->cq);
        GIVES(1, poll_one(far, wr_id));
    }
}

CASE(solicited_arming_passes_over_other_completions)
{
    uint64_t solicited;

    connect_new(IBV_QPT_RC);
    solicited = leave_unpolled(IBV_SEND_SOLICITED);
    post(far, 0, 0, WR(RDMA_WRITE));
    let_device_work();
    GIVES(1, poll_one(far, solicited));
    arm(far, true);
    expect_silence(far);
    arm(far, false);
    expect_wake_up(far, far->cq);
}

CASE(an_unpolled_unsolicited_receive_is_told_apart)
{
    connect_new(IBV_QPT_RC);
    leave_unpolled(0);
    arm(far, true);
    if (on_this_device(EARLY_SOLICITED_EVENT))
        expect_wake_up(far, far->cq);
    expect_silence(far);
}

CASE(a_write_with_immediate_can_solicit)
{
    connect_new(IBV_QPT_RC);
    arm(far, true);
    receive(far, 0, 0);
    post(near, 0, 0, WR(RDMA_WRITE_WITH_IMM, .send_flags = IBV_SEND_SOLICITED));
    expect_wake_up(far, far->cq);
}

CASE(a_failure_counts_as_solicited)
{
    connect_new(IBV_QPT_RC);
    arm(far, true);
    receive(far, 0, 8);
    OK(set_state(far, IBV_QPS_ERR));
    expect_wake_up(far, far->cq);

    connect_new(IBV_QPT_RC);
    arm(near, true);
    post(near, 0, 8, WR(RDMA_WRITE, KEYED(far, 0, far->mr.rkey ^ 1)));
    expect_wake_up(near, near->cq);
}

CASE(arming_for_all_outranks_solicited_only)
{
    connect_new(IBV_QPT_RC);
    for (int first = 0; first < 2; first++) {
        arm(far, first);
        arm(far, !first);
        exchange(near, far, 8 * first, 8);
        expect_wake_up(far, far->cq);
    }
}

CASE(cqs_share_a_channel)
{
    verbsd_cq cqs[3];
    verbsd_qp senders[3];

    for (int i = 0; i < 3; i++) {
        cqs[i] = near->cq = create_cq(near, 4);
        OK(verbsd_set_user_data(near->connection, cqs[i].id, &cqs[i]));
        connect_new(IBV_QPT_RC);
        senders[i] = near->qp;
        arm(near, false);
    }
    for (int i = 2; i > 0; i--) {
        near->qp = senders[i];
        post(near, 0, 0, WR(RDMA_WRITE));
        assert_ptr_equal(expect_wake_up(near, cqs[i]), &cqs[i]);
    }
    expect_silence(near);
}

CASE(arming_outlasts_a_resize)
{
    connect_new(IBV_QPT_RC);
    arm(far, false);
    OK(verbsd_resize_cq(far->connection, far->cq, 2 * CQ_DEPTH));
    send_to_far(0);
    expect_wake_up(far, far->cq);
}

/*
 * The arming falls before, on and after the completion, as the delay sweeps. A fast machine does
 * many more than the least number of rounds.
 */
static void race_arming(bool solicited_only)
{
    uint64_t end = monotonic_ns() + NS_PER_S / 2;

    connect_new(IBV_QPT_RC);
    for (int round = 0; round < 140 || monotonic_ns() < end; round++) {
        uint64_t wr_id = receive(far, 0, 0);
        uint64_t send = post(near, 0, 0, WR(SEND, .send_flags = IBV_SEND_SOLICITED));
        uint64_t until = monotonic_ns() + (UINT64_C(64) << round % 14);
        verbsd_cq cq;

        while (monotonic_ns() < until)
            cpu_relax();
        /* Most rounds do as UCX does, and have no poll between the arming and the wait. */
        while (!poll_one(far, wr_id)) {
            arm(far, solicited_only);
            if (round % 3 == 0 && poll_one(far, wr_id))
                break;
            OK(verbsd_get_cq_event(far->connection, far->channel, PATIENCE_MS, &cq, NULL));
        }
        SUCCEEDS(near, send);
        /* A left-over event would cover for a lost one in the next round. */
        while (verbsd_get_cq_event(far->connection, far->channel, 0, &cq, NULL) == 0)
            continue;
    }
}

CASE(no_wake_up_is_lost)
{
    race_arming(false);
}

CASE(no_solicited_wake_up_is_lost)
{
    race_arming(true);
}

/* More than the channel's socket holds, which is under 300 by default. */
static void pile_up_events(void)
{
    connect_new(IBV_QPT_RC);
    for (int i = 0; i < 400; i++) {
        arm(near, false);
        SUCCEEDS(near, post(near, 0, 0, WR(RDMA_WRITE)));
    }
}

CASE(unread_events_stall_nothing)
{
    pile_up_events();
    expect_wake_up(near, near->cq);
    exchange(far, near, 0, 8);
    GIVES(3, destroy(near, near->channel.id));
}

CASE(an_event_behind_a_backlog_still_comes)
{
    verbsd_cq cq;

    pile_up_events();
    near->cq = create_cq(near, 1);
    connect_new(IBV_QPT_RC);
    arm(near, false);
    SUCCEEDS(near, post(near, 0, 0, WR(RDMA_WRITE)));
    do
        OK(verbsd_get_cq_event(near->connection, near->channel, PATIENCE_MS, &cq, NULL));
    while (cq.id != near->cq.id);
}

CASE(the_events_of_a_destroyed_cq_go_with_it)
{
    verbsd_cq cq;

    connect_new(IBV_QPT_RC);
    arm(far, false);
    send_to_far(0);
    assert_true(is_readable(far->channel.fd, PATIENCE_MS));
    GIVES(2, destroy(far, far->cq.id));
    GIVES(-EAGAIN, verbsd_get_cq_event(far->connection, far->channel, 0, &cq, NULL));
}
