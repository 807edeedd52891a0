/* Destroying an object with all that depends on it. */
#include "tests/conformance/suite.h"

#define GONE(...) ((struct verbsd_destroyed){{__VA_ARGS__}})

static void expect_cascade(uint64_t id, struct verbsd_destroyed wanted)
{
    struct verbsd_destroyed gone;
    int total = 0;

    for (size_t kind = 0; kind < ARRAY_SIZE(wanted.count); kind++)
        total += wanted.count[kind];
    GIVES(-EBUSY, verbsd_destroy(far->connection, id, VERBSD_NO_CASCADE, NULL));
    GIVES(total, verbsd_destroy(far->connection, id, 0, &gone));
    assert_memory_equal(&gone, &wanted, sizeof(gone));
    GIVES(0, destroy(far, id));
}

CASE(a_context_takes_everything)
{
    expect_cascade(far->context.id, hold_every_kind());
    GIVES(-ESTALE, set_state(far, IBV_QPS_ERR));
    GIVES(-ESTALE, verbsd_post_send(far->connection, far->qp, &WR(SEND), NULL));
    GIVES(-ESTALE, verbsd_poll_cq(far->connection, far->cq, 1, &(struct ibv_wc){0}));
    /* The buffer is the connection's. */
    OK(verbsd_open_device(far->connection, device_name, &far->context));
    OK(verbsd_alloc_pd(far->connection, far->context, &far->pd));
    register_range(far, 0, MEMORY_SIZE, ALL_ACCESS);
}

CASE(a_pd_takes_its_own_and_leaves_the_rest)
{
    struct verbsd_destroyed held = hold_every_kind();

    held.count[VERBSD_KIND_QP] = 2; /* an XRC target is its domain's */
    held.count[VERBSD_KIND_CONTEXT] = held.count[VERBSD_KIND_XRCD] = 0;
    held.count[VERBSD_KIND_CHANNEL] = held.count[VERBSD_KIND_CQ] = 0;
    expect_cascade(far->pd.id, held);
    NO_COMPLETION(far);
}

CASE(a_channel_takes_its_cqs_and_their_qps)
{
    connect_new(IBV_QPT_RC);
    create_cq(far, 1);
    expect_cascade(far->channel.id,
                   GONE([VERBSD_KIND_CHANNEL] = 1, [VERBSD_KIND_CQ] = 2, [VERBSD_KIND_QP] = 1));
    OK(verbsd_read_mr(far->connection, far->mr, 0, &(char){0}, 1));
}

CASE(a_cq_takes_the_qps_that_use_it_either_way)
{
    struct verbsd_qp_attr sending = usual_qp(far, IBV_QPT_RC), receiving = sending;

    sending.send_cq = receiving.recv_cq = create_cq(far, 1);
    create_qp(far, sending);
    create_qp(far, receiving);
    connect_new(IBV_QPT_RC);
    expect_cascade(sending.send_cq.id, GONE([VERBSD_KIND_CQ] = 1, [VERBSD_KIND_QP] = 2));
    exchange(near, far, 0, 8);
}

CASE(an_srq_takes_its_qps)
{
    struct verbsd_qp_attr attr = usual_qp(far, IBV_QPT_RC);

    attr.srq = create_srq(far);
    create_qp(far, attr);
    create_qp(far, attr);
    expect_cascade(attr.srq.id, GONE([VERBSD_KIND_SRQ] = 1, [VERBSD_KIND_QP] = 2));
}

CASE(a_buffer_takes_its_regions)
{
    connect_new(IBV_QPT_RC);
    register_range(far, 1, 1, 0);
    expect_cascade(far->buffer.id, GONE([VERBSD_KIND_BUFFER] = 1, [VERBSD_KIND_MR] = 2));
    COMPLETES(near, post(near, 0, 8, WR(RDMA_WRITE, AT(far, 0))), IBV_WC_REM_ACCESS_ERR);
}

CASE(in_order_nothing_needs_a_cascade)
{
    connect_new(IBV_QPT_RC);
    receive(far, 0, 8);

    const uint64_t order[] = {far->qp.id, far->cq.id, far->channel.id,
                              far->mr.id, far->pd.id, far->context.id};
    for (size_t i = 0; i < ARRAY_SIZE(order); i++)
        GIVES(1, verbsd_destroy(far->connection, order[i], VERBSD_NO_CASCADE, NULL));
}

CASE(traffic_stops_with_the_cascade)
{
    connect_new(IBV_QPT_RC);
    for (int i = 0; i < QUEUE_DEPTH; i++)
        post(near, 0, MEMORY_SIZE, WR(RDMA_WRITE, AT(far, 0)));
    GIVES(6, destroy(far, far->context.id));
    memset(far->memory, 0, MEMORY_SIZE);
    memset(far->expected, 0, MEMORY_SIZE);
    let_device_work();
    GIVES(6, destroy(near, near->context.id));
}
