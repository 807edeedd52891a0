/*
 * The requester and the responder on a link that has packets. It carries RC sends, writes and reads
 * in segments, loses nothing, and keeps every answer until a test lets it through.
 */
#include "daemon/device/software/requester.h"
#include "tests/unit/soft/rig.h"

#include <string.h>

#define MTU 256
#define LENGTH (4 * MTU + 3)

/* A segment of a request, or of its answer. */
struct packet {
    struct list link;
    struct device_send_wr header;
    uint32_t requester;
    uint64_t offset, size, length; /* of `bytes` in the message; of the message */
    struct soft_result result;
    char bytes[MTU];
};

struct packet_qp {
    struct soft_qp base;
    uint64_t sent; /* of `next_send` */
};

/* Tests have one requester and one responder. */
static struct list requests = LIST_INITIALIZER(requests), answers = LIST_INITIALIZER(answers);
static struct end *a, *b;

static struct packet *enqueue(struct list *queue, const struct packet *model)
{
    struct packet *packet = malloc(sizeof(*packet));

    *packet = *model;
    list_append(queue, &packet->link);
    return packet;
}

static void discard(struct list *queue)
{
    while (!list_is_empty(queue))
        free(container_of(list_shift(queue), struct packet, link));
}

static bool is_read(const struct packet *packet)
{
    return packet->header.opcode == IBV_WR_RDMA_READ;
}

static bool is_last(const struct packet *packet)
{
    return packet->offset + packet->size == packet->length;
}

/* Copies between a packet and its part of the requester's memory. */
static void copy_payload(struct packet *packet, struct soft_spans *memory)
{
    struct soft_transfer transfer = {0};
    struct soft_spans bytes;

    soft_spans_set(&bytes, packet->bytes, packet->size);
    soft_spans_cut(memory, packet->offset, packet->size);
    soft_copy_slice(&transfer, is_read(packet) ? memory : &bytes,
                    is_read(packet) ? &bytes : memory);
    assert_int_equal(transfer.bytes_done, packet->size);
}

static enum soft_outcome transmit(struct soft_request *request)
{
    struct packet_qp *qp = container_of(request->qp, struct packet_qp, base);
    struct packet *packet =
        enqueue(&requests, &(struct packet){.header = request->send->wr,
                                            .requester = qp->base.number,
                                            .offset = qp->sent,
                                            .size = MIN(MTU, request->length - qp->sent),
                                            .length = request->length});

    if (!is_read(packet))
        copy_payload(packet, &request->memory);
    qp->sent = is_last(packet) ? 0 : qp->sent + packet->size;
    runnable_wake(&soft_find_qp(qp->base.device, qp->base.attr.dest_qp_num)->runnable);
    return is_last(packet) ? SOFT_SENT : SOFT_PARTLY_DONE;
}

static bool respond(struct soft_qp *qp, uint64_t *cost)
{
    struct packet *packet = list_first(&requests, struct packet, link);
    struct soft_transfer transfer = {0};
    struct soft_spans data;
    enum soft_outcome outcome;

    if (list_is_empty(&requests) || packet->requester == qp->number || !soft_qp_can_receive(qp))
        return false;

    struct soft_segment segment = {.header = &packet->header,
                                   .source_qp = packet->requester,
                                   .offset = packet->offset,
                                   .length = packet->length,
                                   .is_last = is_last(packet),
                                   .data = &data,
                                   .transfer = &transfer,
                                   .result = &packet->result};

    /* Only an RDMA header has the whole length. */
    if (!work_opcode(packet->header.opcode).right)
        segment.length = packet->offset + packet->size;
    soft_spans_set(&data, packet->bytes, packet->size);
    outcome = soft_respond(qp, &segment);
    *cost += packet->result.cost;
    if (outcome == SOFT_NOT_READY)
        return false;
    assert_true(outcome == SOFT_DONE || outcome == SOFT_FAILED);
    if (outcome == SOFT_FAILED || is_read(packet) || is_last(packet))
        enqueue(&answers, packet);
    free(container_of(list_shift(&requests), struct packet, link));
    return true;
}

/* Lets through the answer to the oldest request, from outside any turn, as a socket would. */
static void answer_one(void)
{
    for (bool ended = false; !ended;) {
        assert_false(list_is_empty(&answers));

        struct packet *packet = container_of(list_shift(&answers), struct packet, link);
        struct soft_qp *qp = soft_qp_of(a->qp);
        struct soft_request request;

        ended = packet->result.status || is_last(packet);
        if (packet->result.status) {
            soft_fail_send(qp, &packet->result);
        } else {
            soft_open_request(&request, qp, fifo_first(&qp->sends));
            if (is_read(packet))
                copy_payload(packet, &request.memory);
            if (ended)
                soft_acknowledge(qp);
        }
        free(packet);
    }
}

static void enter_state(struct soft_qp *qp, enum ibv_qp_state state)
{
    if (state == IBV_QPS_ERR || state == IBV_QPS_RESET)
        container_of(qp, struct packet_qp, base)->sent = 0;
}

static void receive_posted(struct soft_qp *qp)
{
    runnable_wake(&qp->runnable);
}

static void release(struct soft_device *soft)
{
    discard(&requests);
    discard(&answers);
    free(soft);
}

static int setup(void **state)
{
    static const struct soft_link link = {.qp_size = sizeof(struct packet_qp),
                                          .transmit = transmit,
                                          .step = respond,
                                          .enter_state = enter_state,
                                          .receive_posted = receive_posted,
                                          .release = release};
    struct soft_device *soft = calloc(1, sizeof(*soft));

    rig_setup(state);
    ops->release(device);
    soft_device_init(soft, &link, "packets0", 1);
    device = &soft->base;
    a = new_end(ALICE, IBV_QPT_RC);
    b = new_end(BOB, IBV_QPT_RC);
    connect_ends(a, b);
    fill(a->buffer, LENGTH, 0);
    return 0;
}

#define LINK_TEST(function) cmocka_unit_test_setup_teardown(function, setup, rig_teardown)

static void requests_overlap_and_complete_only_when_answered(void **state)
{
    struct request read = make_request(a, b, IBV_WR_RDMA_READ, LENGTH);
    struct ibv_sge scatter[] = {{a->iova + MIB, MTU + 1, a->mr->lkey},
                                {a->iova + MIB + MTU + 2, LENGTH - MTU - 1, a->mr->lkey}};
    struct ibv_wc wc;

    read.wr.sg_list = scatter;
    read.wr.num_sge = ARRAY_SIZE(scatter);
    post_receive(b, 7, MIB, MIB);
    post_simple(a, b, IBV_WR_RDMA_WRITE, LENGTH);
    post(a, read);
    post_simple(a, b, IBV_WR_SEND, LENGTH);
    assert_int_equal(expect(b, IBV_WC_SUCCESS).wc.byte_len, LENGTH);
    assert_memory_equal(b->buffer, a->buffer, LENGTH + 1);
    assert_memory_equal(b->buffer + MIB, a->buffer, LENGTH + 1);
    expect_nothing(a);

    answer_one();
    assert_int_equal(expect(a, IBV_WC_SUCCESS).wc.opcode, IBV_WC_RDMA_WRITE);
    expect_nothing(a);
    answer_one();
    wc = expect(a, IBV_WC_SUCCESS).wc;
    assert_int_equal(wc.opcode, IBV_WC_RDMA_READ);
    assert_int_equal(wc.byte_len, LENGTH);
    assert_memory_equal(a->buffer + MIB, a->buffer, MTU + 1);
    assert_int_equal(a->buffer[MIB + MTU + 1], 0);
    assert_memory_equal(a->buffer + MIB + MTU + 2, a->buffer + MTU + 1, LENGTH - MTU);
    answer_one();
    assert_int_equal(expect(a, IBV_WC_SUCCESS).wc.opcode, IBV_WC_SEND);
}

static void a_send_goes_on_once_there_is_a_receive(void **state)
{
    post_simple(a, b, IBV_WR_SEND, LENGTH);
    expect_nothing(b);
    post_receive(b, 1, 0, LENGTH);
    expect(b, IBV_WC_SUCCESS);
    assert_memory_equal(b->buffer, a->buffer, LENGTH);
}

static void segments_fill_one_receive_of_an_srq(void **state)
{
    add_srq(b);
    add_qp(b, IBV_QPT_RC);
    assert_ok(move_to(a, IBV_QPS_RESET));
    connect_ends(a, b);
    post_receive(b, 1, 0, MIB);
    post_receive(b, 2, MIB, MIB);
    post_simple(a, b, IBV_WR_SEND, LENGTH);
    post_simple(a, b, IBV_WR_SEND, LENGTH);
    for (unsigned i = 0; i < 2; i++) {
        assert_int_equal(expect(b, IBV_WC_SUCCESS).wc.wr_id, i + 1);
        assert_memory_equal(b->buffer + i * MIB, a->buffer, LENGTH);
    }
}

static void a_fenced_request_starts_at_the_last_answer(void **state)
{
    struct request fenced = make_request(a, b, IBV_WR_RDMA_WRITE, LENGTH);

    fenced.wr.flags |= IBV_SEND_FENCE;
    fenced.wr.remote.remote_addr += MIB;
    fill(b->buffer, LENGTH, 9);
    post_simple(a, b, IBV_WR_RDMA_READ, LENGTH);
    post(a, fenced);
    settle();
    assert_int_equal(b->buffer[MIB], 0);
    answer_one();
    settle();
    assert_memory_equal(b->buffer + MIB, b->buffer, LENGTH);
}

static void a_local_failure_waits_for_earlier_answers(void **state)
{
    post_simple(a, b, IBV_WR_RDMA_WRITE, LENGTH);
    post_simple(a, b, IBV_WR_RDMA_WRITE, BUFFER_SIZE + 1);
    expect_nothing(a);
    answer_one();
    expect(a, IBV_WC_SUCCESS);
    expect(a, IBV_WC_LOC_PROT_ERR);
}

static void a_refusal_midway_flushes_those_in_flight(void **state)
{
    post_receive(b, 1, 0, 2 * MTU);
    post_simple(a, b, IBV_WR_RDMA_WRITE, 8);
    post_simple(a, b, IBV_WR_SEND, LENGTH);
    post_simple(a, b, IBV_WR_RDMA_WRITE, 8);
    expect(b, IBV_WC_LOC_LEN_ERR);
    assert_int_equal(b->buffer[2 * MTU], 0);
    answer_one();
    answer_one();
    expect(a, IBV_WC_SUCCESS);
    expect(a, IBV_WC_REM_INV_REQ_ERR);
    expect(a, IBV_WC_WR_FLUSH_ERR);
    expect_nothing(a);
}

static void sqd_drains_at_the_last_answer(void **state)
{
    struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};

    post_simple(a, b, IBV_WR_RDMA_WRITE, 8);
    assert_ok(ops->modify_qp(a->qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY, &error));
    post_simple(a, b, IBV_WR_RDMA_WRITE, LENGTH);
    settle();
    assert_int_equal(a->events[IBV_EVENT_SQ_DRAINED], 0);
    answer_one();
    settle();
    assert_int_equal(a->events[IBV_EVENT_SQ_DRAINED], 1);
    assert_int_equal(b->buffer[8], 0);
    assert_ok(move_to(a, IBV_QPS_RTS));
    settle();
    assert_memory_equal(b->buffer, a->buffer, LENGTH);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        LINK_TEST(requests_overlap_and_complete_only_when_answered),
        LINK_TEST(a_send_goes_on_once_there_is_a_receive),
        LINK_TEST(segments_fill_one_receive_of_an_srq),
        LINK_TEST(a_fenced_request_starts_at_the_last_answer),
        LINK_TEST(a_local_failure_waits_for_earlier_answers),
        LINK_TEST(a_refusal_midway_flushes_those_in_flight),
        LINK_TEST(sqd_drains_at_the_last_answer),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
