/*
 * RDMA writes between two QPs of one process, through libibverbs: the system's or the drop-in.
 *
 *     bench-loopback DEVICE GID-INDEX SIZE DEPTH
 *
 * With a depth of 0 it times the registration instead.
 */
#include "tests/bench/samples.h"
#include "tests/harness/connect.h"

#include <err.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

#define SECONDS 1
#define MAX_SAMPLES 100000
#define ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

static void *need(void *object, const char *what)
{
    if (!object)
        err(1, "%s", what);
    return object;
}

static struct ibv_context *open_device(const char *name)
{
    struct ibv_device **devices = need(ibv_get_device_list(NULL), "ibv_get_device_list");

    for (; *devices; devices++)
        if (strcmp(ibv_get_device_name(*devices), name) == 0)
            return need(ibv_open_device(*devices), "ibv_open_device");
    errx(1, "there is no device %s", name);
}

static void write_batch(struct ibv_qp *qp, struct ibv_send_wr *request, unsigned depth,
                        unsigned count)
{
    struct ibv_send_wr *bad;
    struct ibv_wc completion;

    for (unsigned posted = 0, done = 0; done < count;) {
        int polled;

        for (; posted < count && posted - done < depth; posted++)
            if (ibv_post_send(qp, request, &bad))
                errx(1, "ibv_post_send failed");
        polled = ibv_poll_cq(qp->send_cq, 1, &completion);
        if (polled < 0 || (polled && completion.status != IBV_WC_SUCCESS))
            errx(1, "a write failed");
        done += polled;
    }
}

static void measure(struct ibv_context *context, uint8_t gid_index, size_t size, unsigned depth)
{
    size_t half = align_up(size, 4096);
    char *memory = memset(need(aligned_alloc(4096, 2 * half), "aligned_alloc"), 0, 2 * half);
    struct ibv_pd *pd = need(ibv_alloc_pd(context), "ibv_alloc_pd");
    struct ibv_mr *mr = need(ibv_reg_mr(pd, memory, 2 * half, ACCESS), "ibv_reg_mr");
    struct ibv_cq *cq = need(ibv_create_cq(context, (int)depth, NULL, NULL, 0), "ibv_create_cq");
    struct ibv_qp_init_attr attr = {
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {depth, 1, 1, 1, 0}};
    struct ibv_qp *from = need(ibv_create_qp(pd, &attr), "ibv_create_qp");
    struct ibv_qp *to = need(ibv_create_qp(pd, &attr), "ibv_create_qp");
    struct ibv_sge sge = {(uintptr_t)memory, size, mr->lkey};
    struct ibv_send_wr request = {.opcode = IBV_WR_RDMA_WRITE,
                                  .send_flags = IBV_SEND_SIGNALED,
                                  .sg_list = &sge,
                                  .num_sge = 1,
                                  .wr.rdma = {sge.addr + half, mr->rkey}};
    unsigned per_sample = depth == 1 ? 1 : 4 * depth;
    struct samples samples;
    uint64_t since;

    if (connect_ibv_qp(from, to->qp_num, gid_index, IBV_MTU_4096) ||
        connect_ibv_qp(to, from->qp_num, gid_index, IBV_MTU_4096))
        errx(1, "the QPs did not connect");
    memset(memory, 0x5a, size);
    write_batch(from, &request, depth, 64);
    samples_begin(&samples, MAX_SAMPLES, SECONDS);
    since = monotonic_ns();
    do
        write_batch(from, &request, depth, per_sample);
    while (samples_add(&samples, &since, per_sample));
    if (memcmp(memory, memory + half, size) != 0)
        errx(1, "the data did not arrive");
    samples_report(&samples);
}

static void measure_registration(struct ibv_context *context, size_t size)
{
    char *memory = memset(need(malloc(size), "malloc"), 1, size);
    struct ibv_pd *pd = need(ibv_alloc_pd(context), "ibv_alloc_pd");
    struct samples samples;
    bool goes_on = true;

    samples_begin(&samples, MAX_SAMPLES, SECONDS);
    while (goes_on) {
        uint64_t since = monotonic_ns();
        struct ibv_mr *mr = need(ibv_reg_mr(pd, memory, size, ACCESS), "ibv_reg_mr");

        goes_on = samples_add(&samples, &since, 1);
        ibv_dereg_mr(mr);
    }
    samples_report(&samples);
    free(memory);
}

int main(int count, char **arguments)
{
    if (count != 5)
        errx(2, "usage: bench-loopback DEVICE GID-INDEX SIZE DEPTH");

    struct ibv_context *context = open_device(arguments[1]);
    size_t size = strtoul(arguments[3], NULL, 0), depth = strtoul(arguments[4], NULL, 0);

    if (depth)
        measure(context, strtoul(arguments[2], NULL, 0), size, depth);
    else
        measure_registration(context, size);
    return 0;
}
