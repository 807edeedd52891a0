/* Each work request and flag, succeeding on RC. */
#include "tests/conformance/suite.h"

#include <endian.h>

static const uint32_t lengths[] = {0, 1, 3, 64, 1023, 1024, 1025, 3 * PAGE + 5};

CASE(send_in_both_directions)
{
    connect_new(IBV_QPT_RC);
    for (size_t i = 0, offset = 1; i < ARRAY_SIZE(lengths); offset += lengths[i++]) {
        exchange(near, far, offset, lengths[i]);
        exchange(far, near, MEMORY_SIZE / 2 + offset, lengths[i]);
    }
}

CASE(send_with_and_without_immediate)
{
    uint64_t first, second;
    struct ibv_wc wc;

    connect_new(IBV_QPT_RC);
    first = receive(far, 0, 100);
    second = receive(far, 100, 100);
    SUCCEEDS(near, post(near, 0, 10, WR(SEND_WITH_IMM, .imm_data = htobe32(0x01020304))));
    SUCCEEDS(near, post(near, 10, 20, WR(SEND, .imm_data = 1)));
    wc = RECEIVES(far, first, 10);
    assert_int_equal(wc.wc_flags & ~IBV_WC_GRH, IBV_WC_WITH_IMM);
    assert_int_equal(be32toh(wc.imm_data), 0x01020304);
    assert_int_equal(RECEIVES(far, second, 20).wc_flags,
                     on_this_device(CONNECTED_GRH) ? IBV_WC_GRH : 0);
    COPIED(far, 0, near, 0, 10);
    COPIED(far, 100, near, 10, 20);
}

CASE(write_and_read_leave_receives_alone)
{
    connect_new(IBV_QPT_RC);
    receive(far, 0, 1);
    for (size_t i = 0, offset = 1; i < ARRAY_SIZE(lengths); offset += lengths[i++]) {
        size_t upper = MEMORY_SIZE / 2 + offset;
        struct ibv_wc wc;

        SUCCEEDS(near, post(near, offset, lengths[i], WR(RDMA_WRITE, AT(far, offset + 2))));
        COPIED(far, offset + 2, near, offset, lengths[i]);
        wc = SUCCEEDS(near, post(near, upper, lengths[i], WR(RDMA_READ, AT(far, upper + 2))));
        assert_int_equal(wc.byte_len, lengths[i]);
        COPIED(near, upper, far, upper + 2, lengths[i]);
    }
    NO_COMPLETION(far);
}

CASE(write_with_immediate_takes_a_receive_but_not_its_buffer)
{
    connect_new(IBV_QPT_RC);
    for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
        uint64_t wr_id = receive(far, 0, i % 2 ? 8 : 0);
        struct ibv_wc wc;

        SUCCEEDS(near, post(near, i, lengths[i],
                            WR(RDMA_WRITE_WITH_IMM, AT(far, 100), .imm_data = htobe32(i + 1))));
        wc = SUCCEEDS(far, wr_id);
        assert_int_equal(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
        assert_int_equal(wc.byte_len, lengths[i]);
        assert_true(wc.wc_flags & IBV_WC_WITH_IMM);
        assert_int_equal(be32toh(wc.imm_data), i + 1);
        COPIED(far, 100, near, i, lengths[i]);
    }
}

CASE(empty_rdma_needs_no_key)
{
    connect_new(IBV_QPT_RC);
    SUCCEEDS(near, post(near, 0, 0, WR(RDMA_WRITE)));
    SUCCEEDS(near, post(near, 0, 0, WR(RDMA_READ)));
}

/* Entries of `length` bytes, with gaps, in falling order of address. */
static void scatter(struct peer *peer, struct ibv_sge *list, size_t count, uint32_t length)
{
    for (size_t i = 0; i < count; i++)
        list[i] = sge_of(peer, (count - i) * PAGE / 2 + i, length);
}

/* Lays side by side what the entries are expected to hold. */
static void gather(const struct peer *peer, const struct ibv_sge *list, size_t count, uint8_t *to)
{
    for (size_t i = 0; i < count; to += list[i++].length)
        memcpy(to, peer->expected + (list[i].addr - address_of(peer, 0)), list[i].length);
}

static void check_scattered(struct peer *peer, const struct ibv_sge *list, const uint8_t *data,
                            size_t length)
{
    for (size_t done = 0; done < length; done += list++->length)
        HOLDS(peer, list->addr - address_of(peer, 0), data + done,
              MIN(list->length, length - done));
}

CASE(send_gathers_and_receive_scatters)
{
    struct ibv_sge sources[MAX_SGE], targets[MAX_SGE];
    struct ibv_recv_wr request = {.wr_id = 1, .sg_list = targets, .num_sge = MAX_SGE};
    uint8_t message[MAX_SGE * 200];

    needs(has_wide_requests(near), "16 SGEs and 256 inline bytes");
    connect_new(IBV_QPT_RC);
    scatter(near, sources, MAX_SGE, 200);
    scatter(far, targets, MAX_SGE, 233);
    sources[3].lkey = register_range(near, 0, MEMORY_SIZE, 0).lkey;
    gather(near, sources, MAX_SGE, message);
    OK(verbsd_post_recv(far->connection, far->qp, &request, NULL));
    SUCCEEDS(near, post(near, 0, 0, WR(SEND, .sg_list = sources, .num_sge = MAX_SGE)));
    RECEIVES(far, 1, sizeof(message));
    check_scattered(far, targets, message, sizeof(message));
}

CASE(write_gathers_and_read_scatters)
{
    struct ibv_sge list[MAX_SGE];
    uint8_t message[MAX_SGE * 200];

    needs(has_wide_requests(near), "16 SGEs and 256 inline bytes");
    connect_new(IBV_QPT_RC);
    scatter(near, list, MAX_SGE, 200);
    gather(near, list, MAX_SGE, message);
    SUCCEEDS(near, post(near, 0, 0, WR(RDMA_WRITE, AT(far, 5), .sg_list = list, .num_sge = 16)));
    HOLDS(far, 5, message, sizeof(message));
    SUCCEEDS(near, post(near, 0, 0, WR(RDMA_READ, AT(far, PAGE), .sg_list = list, .num_sge = 16)));
    check_scattered(near, list, far->expected + PAGE, sizeof(message));
}

CASE(large_messages_arrive_whole)
{
    const uint32_t half = (1 << 20) + 4;
    verbsd_buffer buffers[2];
    verbsd_mr regions[2];
    struct ibv_sge sge;
    uint32_t *words;

    for (int i = 0; i < 2; i++) {
        struct peer *peer = i ? far : near;

        OK(verbsd_alloc_buffer(peer->connection, 2 * half, &buffers[i]));
        regions[i] = register_memory(peer, buffers[i].addr, 2 * half, ALL_ACCESS);
    }
    words = buffers[0].addr;
    for (uint32_t i = 0; i < half / sizeof(*words); i++)
        words[i] = i + 1;
    connect_new(IBV_QPT_RC);
    for (int back = 0; back < 2; back++) {
        struct verbsd_send_wr request =
            WR(RDMA_WRITE, .sg_list = &sge, .num_sge = 1, .remote_addr = (uintptr_t)buffers[1].addr,
               .rkey = regions[1].rkey);

        sge = (struct ibv_sge){(uintptr_t)words + back * half, half, regions[0].lkey};
        request.opcode = back ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
        SUCCEEDS(near, post(near, 0, 0, request));
    }
    GIVES(0, memcmp(buffers[1].addr, words, half));
    GIVES(0, memcmp((char *)words + half, words, half));
    OK(verbsd_free_buffer(near->connection, buffers[0]));
    OK(verbsd_free_buffer(far->connection, buffers[1]));
}

static void check_atomic(struct verbsd_send_wr request, uint64_t before, uint64_t after)
{
    store(far, 64, &before, sizeof(before));
    assert_int_equal(SUCCEEDS(near, post(near, 8, 8, request)).byte_len, 8);
    HOLDS(near, 8, &before, sizeof(before));
    HOLDS(far, 64, &after, sizeof(after));
}

CASE(compare_and_swap)
{
    const uint64_t value = UINT64_C(0x0102030405060708);
    struct verbsd_send_wr swap =
        WR(ATOMIC_CMP_AND_SWP, AT(far, 64), .compare_add = value, .swap = ~value);

    connect_new(IBV_QPT_RC);
    check_atomic(swap, value, ~value);
    check_atomic(swap, (uint32_t)value, (uint32_t)value);
}

CASE(fetch_and_add)
{
    connect_new(IBV_QPT_RC);
    check_atomic(WR(ATOMIC_FETCH_AND_ADD, AT(far, 64), .compare_add = 1), UINT32_MAX,
                 UINT64_C(1) << 32);
    check_atomic(WR(ATOMIC_FETCH_AND_ADD, AT(far, 64), .compare_add = UINT64_MAX), 5, 4);
}

CASE(more_atomics_than_the_responder_takes_wait_their_turn)
{
    uint64_t ids[QUEUE_DEPTH], count = 0;

    connect_new(IBV_QPT_RC);
    store(far, 0, &count, 8);
    for (int i = 0; i < QUEUE_DEPTH; i++)
        ids[i] = post(near, 8 * i, 8, WR(ATOMIC_FETCH_AND_ADD, AT(far, 0), .compare_add = 1));
    for (; count < QUEUE_DEPTH; count++) {
        SUCCEEDS(near, ids[count]);
        HOLDS(near, 8 * count, &count, 8);
    }
    HOLDS(far, 0, &count, 8);
}

CASE(a_fence_waits_for_earlier_reads)
{
    const uint32_t length = 4 * PAGE;
    uint64_t read, write;

    connect_new(IBV_QPT_RC);
    read = post(near, 0, length, WR(RDMA_READ, AT(far, 0)));
    write = post(near, 0, length, WR(RDMA_WRITE, AT(far, length), .send_flags = IBV_SEND_FENCE));
    SUCCEEDS(near, read);
    SUCCEEDS(near, write);
    COPIED(near, 0, far, 0, length);
    COPIED(far, length, far, 0, length);
}

CASE(a_write_lands_before_the_send_behind_it)
{
    uint64_t wr_id;

    connect_new(IBV_QPT_RC);
    wr_id = receive(far, 0, 0);
    post(near, 0, MEMORY_SIZE, WR(RDMA_WRITE, AT(far, 0)));
    post(near, 0, 0, WR(SEND));
    RECEIVES(far, wr_id, 0);
    COPIED(far, 0, near, 0, MEMORY_SIZE);
}

CASE(inline_data_is_taken_when_posted_and_needs_no_key)
{
    uint8_t bytes[MAX_INLINE];
    struct ibv_sge list[] = {{(uintptr_t)bytes, 56, 0}, {(uintptr_t)bytes + 56, 200, 0}};
    uint64_t send, write, wr_id;

    needs(has_wide_requests(near), "16 SGEs and 256 inline bytes");
    connect_new(IBV_QPT_RC);
    memcpy(bytes, near->memory, sizeof(bytes));
    /* With no receive yet, the send is retried long after its source is gone. */
    send = post(near, 0, 0, WR(SEND, .sg_list = list, .num_sge = 2, .send_flags = IBV_SEND_INLINE));
    write = post(near, 0, 0,
                 WR(RDMA_WRITE, AT(far, PAGE), .sg_list = list, .num_sge = 1,
                    .send_flags = IBV_SEND_INLINE));
    explicit_bzero(bytes, sizeof(bytes));
    NO_COMPLETION(near);
    wr_id = receive(far, 0, MAX_INLINE);
    SUCCEEDS(near, send);
    SUCCEEDS(near, write);
    RECEIVES(far, wr_id, MAX_INLINE);
    COPIED(far, 0, near, 0, MAX_INLINE);
    COPIED(far, PAGE, near, 0, 56);
}

CASE(a_qp_can_talk_to_itself)
{
    create_qp(near, usual_qp(near, IBV_QPT_RC));
    bring_to(near, near, IBV_QPS_RTS);
    SUCCEEDS(near, post(near, 0, 100, WR(RDMA_WRITE, AT(near, PAGE))));
    COPIED(near, PAGE, near, 0, 100);
}

CASE(a_path_by_gid_connects)
{
    near->path.is_global = far->path.is_global = true;
    connect_new(IBV_QPT_RC);
    exchange(near, far, 0, 100);
}

CASE(the_short_way_connects)
{
    for (enum ibv_qp_type type = IBV_QPT_RC; type <= IBV_QPT_UC; type++) {
        struct verbsd_qp_address near_address, far_address;

        create_qp(near, usual_qp(near, type));
        create_qp(far, usual_qp(far, type));
        OK(verbsd_prepare_qp(near->connection, near->qp, &near_address));
        OK(verbsd_prepare_qp(far->connection, far->qp, &far_address));
        OK(verbsd_connect_qp(near->connection, near->qp, &far_address));
        OK(verbsd_connect_qp(far->connection, far->qp, &near_address));
        exchange(near, far, 2 * PAGE * type, PAGE + 1);
    }
}
