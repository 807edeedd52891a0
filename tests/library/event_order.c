/* An event that marks the end of a queue's work comes after that work's completions. */
#include "tests/library/fixture.h"

#define ROUNDS 300

/* Spins, so as to look at the CQ as early as a program can. */
static void take_event(const struct client *client, enum ibv_event_type type)
{
    uint64_t deadline = monotonic_ns() + DEADLINE_MS * NS_PER_MS;
    struct verbsd_async_event event = {0};
    int result;

    do
        result = verbsd_get_async_event(client->verbsd, client->context, 0, &event);
    while (result == -EAGAIN && monotonic_ns() < deadline);
    expect_ok(result);
    assert_int_equal(event.type, type);
}

/* A QP that is connected to itself, and sends two bytes for which its SRQ has no receive yet. */
static verbsd_qp start_send(const struct client *client, verbsd_cq cq, verbsd_srq srq)
{
    struct verbsd_qp_attr attr = {.type = IBV_QPT_RC,
                                  .pd = client->pd,
                                  .send_cq = cq,
                                  .recv_cq = cq,
                                  .srq = srq,
                                  .cap = {.max_send_wr = 1, .max_send_sge = 1}};
    struct ibv_sge sge = {(uintptr_t)client->buffer.addr, 2, client->mr.lkey};
    struct verbsd_send_wr send = {
        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
    verbsd_qp qp;

    expect_ok(verbsd_create_qp(client->verbsd, &attr, &qp));
    expect_ok(connect_to_itself(client, qp));
    expect_ok(verbsd_post_send(client->verbsd, qp, &send, NULL));
    return qp;
}

/* Drains a QP into a receive of `room` bytes. */
static void check_order(const struct client *client, uint32_t room, enum ibv_event_type type)
{
    struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
    struct ibv_sge sge = {(uintptr_t)client->buffer.addr, room, client->mr.lkey};
    struct ibv_recv_wr receive = {.sg_list = &sge, .num_sge = 1};
    struct verbsd_srq_attr sizes = {.max_wr = 1, .max_sge = 1};
    struct ibv_wc completions[2];
    verbsd_srq srq;
    verbsd_cq cq;

    expect_ok(verbsd_create_cq(client->verbsd, client->context, 2, NULL, &cq));
    expect_ok(verbsd_create_srq(client->verbsd, client->pd, &sizes, &srq));
    for (int round = 0; round < ROUNDS; round++) {
        verbsd_qp qp = start_send(client, cq, srq);

        expect_ok(verbsd_modify_qp(client->verbsd, qp, &drain,
                                   IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY));
        expect_ok(verbsd_post_srq_recv(client->verbsd, srq, &receive, NULL));
        take_event(client, type);
        assert_int_equal(verbsd_poll_cq(client->verbsd, cq, 2, completions), 2);
        assert_int_equal(verbsd_destroy(client->verbsd, qp.id, 0, NULL), 1);
    }
}

/* A program polls once more and destroys the QP; a later completion would cost it a buffer. */
static void the_last_wqe_is_in_the_cq(void **state)
{
    check_order(*state, 1, IBV_EVENT_QP_LAST_WQE_REACHED);
}

static void drained_sends_are_in_the_cq(void **state)
{
    check_order(*state, 2, IBV_EVENT_SQ_DRAINED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(the_last_wqe_is_in_the_cq),
        client_test(drained_sends_are_in_the_cq),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
