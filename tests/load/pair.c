#include "tests/load/pair.h"

#include <err.h>
#include <stdlib.h>
#include <unistd.h>

#define ACCESS                                                                                     \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |                   \
     IBV_ACCESS_REMOTE_ATOMIC)
#define WORD sizeof(uint64_t)

int check(int result)
{
    if (result < 0)
        errx(1, "%s", verbsd_last_error());
    return result;
}

static verbsd_qp create_qp(const struct end *end, verbsd_pd pd)
{
    struct verbsd_qp_attr attr = {
        .type = IBV_QPT_RC,
        .pd = pd,
        .send_cq = end->cq,
        .recv_cq = end->cq,
        .cap = {.max_send_wr = PAIR_QUEUE_DEPTH,
                .max_recv_wr = 1,
                .max_send_sge = 1,
                .max_recv_sge = 1},
    };
    verbsd_qp qp;

    check(verbsd_create_qp(end->verbsd, &attr, &qp));
    return qp;
}

static void open_end(struct end *end, struct verbsd *verbsd, size_t size,
                     struct verbsd_qp_address *address)
{
    if (!verbsd)
        check(verbsd_connect(NULL, &verbsd));
    end->verbsd = verbsd;
    check(verbsd_set_timeout(verbsd, PAIR_TIMEOUT_MS));
    check(verbsd_open_device(verbsd, "soft0", &end->context));
    check(verbsd_alloc_pd(verbsd, end->context, &end->pd));
    check(verbsd_alloc_buffer(verbsd, size, &end->buffer));
    check(verbsd_reg_mr(verbsd, end->pd, end->buffer.addr, size, ACCESS, &end->mr));
    check(verbsd_create_channel(verbsd, end->context, &end->channel));
    check(verbsd_create_cq(verbsd, end->context, PAIR_QUEUE_DEPTH,
                           &(struct verbsd_cq_attr){.channel = end->channel}, &end->cq));
    end->qp = create_qp(end, end->pd);
    check(verbsd_prepare_qp(verbsd, end->qp, address));
}

void pair_open(struct pair *pair, size_t size, bool one_connection)
{
    struct verbsd_qp_address near, far;

    *pair = (struct pair){.size = size, .random = getpid()};
    open_end(&pair->near, NULL, size, &near);
    open_end(&pair->far, one_connection ? pair->near.verbsd : NULL, size, &far);
    check(verbsd_connect_qp(pair->near.verbsd, pair->near.qp, &far));
    check(verbsd_connect_qp(pair->far.verbsd, pair->far.qp, &near));
}

void pair_close(struct pair *pair)
{
    if (pair->far.verbsd != pair->near.verbsd)
        verbsd_disconnect(pair->far.verbsd);
    verbsd_disconnect(pair->near.verbsd);
    check(verbsd_free_buffer(NULL, pair->near.buffer));
    check(verbsd_free_buffer(NULL, pair->far.buffer));
}

static void stretch_end(struct end *end, size_t size, size_t times)
{
    struct verbsd_extent *extents = calloc(times, sizeof(*extents));

    if (!extents)
        err(1, "calloc");
    for (size_t i = 0; i < times; i++)
        extents[i] = (struct verbsd_extent){end->buffer.id, 0, size};
    check(verbsd_reg_mr_extents(end->verbsd, end->pd, extents, times, (uintptr_t)end->buffer.addr,
                                ACCESS, &end->mr));
    free(extents);
}

void pair_stretch(struct pair *pair, size_t times)
{
    stretch_end(&pair->near, pair->size, times);
    stretch_end(&pair->far, pair->size, times);
}

static uint64_t pair_random(struct pair *pair, uint64_t limit)
{
    pair->random = pair->random * UINT64_C(6364136223846793005) + 1;
    return (pair->random >> 24) % limit;
}

static uint64_t *words_at(const struct end *end, size_t offset)
{
    return (uint64_t *)end->buffer.addr + offset / WORD;
}

static struct ibv_sge sge_at(const struct end *end, size_t offset, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)words_at(end, offset), length, end->mr.lkey};
}

void pair_post(struct pair *pair, enum ibv_wr_opcode opcode, size_t offset, uint32_t length)
{
    struct ibv_sge sge = sge_at(&pair->near, offset, length);
    struct verbsd_send_wr request = {
        .sg_list = &sge,
        .num_sge = 1,
        .opcode = opcode,
        .send_flags = IBV_SEND_SIGNALED,
        .remote_addr = (uintptr_t)words_at(&pair->far, offset),
        .rkey = pair->far.mr.rkey,
        .compare_add = 1,
    };

    check(verbsd_post_send(pair->near.verbsd, pair->near.qp, &request, NULL));
}

/* The receiver sleeps on its channel, so a lost wake-up shows. */
static void send_and_receive(struct pair *pair, size_t offset, uint32_t length)
{
    struct end *far = &pair->far;
    struct ibv_sge sge = sge_at(far, offset, length);
    struct ibv_recv_wr request = {.sg_list = &sge, .num_sge = 1};
    struct ibv_wc completion;
    verbsd_cq cq;

    check(verbsd_post_recv(far->verbsd, far->qp, &request, NULL));
    check(verbsd_req_notify_cq(far->verbsd, far->cq, 0));
    pair_post(pair, IBV_WR_SEND, offset, length);
    check(verbsd_get_cq_event(far->verbsd, far->channel, PAIR_TIMEOUT_MS, &cq, NULL));
    check(verbsd_wait_cq(far->verbsd, cq, 0, &completion));
    if (completion.byte_len != length)
        errx(1, "a send of %u bytes arrived as %u", length, completion.byte_len);
}

void pair_exchange(struct pair *pair)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                                 IBV_WR_ATOMIC_FETCH_AND_ADD};
    enum ibv_wr_opcode opcode = opcodes[pair_random(pair, 4)];
    bool is_atomic = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    bool fetches = is_atomic || opcode == IBV_WR_RDMA_READ;
    size_t room = pair->size / WORD;
    size_t count = is_atomic ? 1 : 1 + (pair_random(pair, room) >> pair_random(pair, 16));
    size_t offset = pair_random(pair, room - count + 1) * WORD;
    uint64_t *source = words_at(fetches ? &pair->far : &pair->near, offset);
    uint64_t *target = words_at(fetches ? &pair->near : &pair->far, offset);
    uint64_t pattern = pair->random;

    for (size_t i = 0; i < count; i++)
        source[i] = pattern + i;
    if (opcode == IBV_WR_SEND)
        send_and_receive(pair, offset, count * WORD);
    else
        pair_post(pair, opcode, offset, count * WORD);
    check(verbsd_wait_cq(pair->near.verbsd, pair->near.cq, PAIR_TIMEOUT_MS, NULL));
    for (size_t i = 0; i < count; i++)
        if (target[i] != pattern + i || source[i] != pattern + i + is_atomic)
            errx(1, "%s: word %zu of %zu is wrong", verbsd_name(VERBSD_WR_OPCODES, opcode), i,
                 count);
}

verbsd_pd pair_furnish(struct pair *pair)
{
    const struct end *end = &pair->near;
    struct verbsd *verbsd = end->verbsd;
    verbsd_pd pd;

    check(verbsd_alloc_pd(verbsd, end->context, &pd));
    check(verbsd_reg_mr(verbsd, pd, end->buffer.addr, pair->size, ACCESS, &(verbsd_mr){0}));
    check(verbsd_alloc_mw(verbsd, pd, IBV_MW_TYPE_1, &(verbsd_mw){0}));
    check(verbsd_create_ah(verbsd, pd, &(struct ibv_ah_attr){.dlid = 1, .port_num = 1},
                           &(verbsd_ah){0}));
    check(verbsd_create_srq(verbsd, pd, &(struct verbsd_srq_attr){.max_wr = 8, .max_sge = 1},
                            &(verbsd_srq){0}));
    create_qp(end, pd);
    return pd;
}
