/* Measures of the data path. */
#include "tests/bench/client.h"
#include "tests/bench/measures.h"
#include "tests/bench/samples.h"

#include <err.h>
#include <string.h>

#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)
#define POLL_BATCH 32
#define MIN_SAMPLES 8

/* Writes from the first half of a buffer to the second. */
struct stream {
    struct client client;
    verbsd_qp qp;
    verbsd_buffer buffer;
    struct ibv_sge sge;
    struct verbsd_send_wr request;
    uint64_t half, outstanding;
};

static void stream_open(struct stream *stream, uint64_t size, uint64_t depth)
{
    struct client *client = &stream->client;
    verbsd_mr mr;

    stream->half = align_up(size, 4096);
    stream->outstanding = 0;
    client_open(client);
    client_add_queues(client, depth);
    stream->qp = client_connect_pair(client, depth);
    check(verbsd_alloc_buffer(client->verbsd, 2 * stream->half, &stream->buffer));
    check(verbsd_reg_mr(client->verbsd, client->pd, stream->buffer.addr, 2 * stream->half,
                        ALL_ACCESS, &mr));
    memset(stream->buffer.addr, 0x5a, size);
    stream->sge = (struct ibv_sge){(uintptr_t)stream->buffer.addr, size, mr.lkey};
    stream->request = (struct verbsd_send_wr){
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED,
        .sg_list = &stream->sge,
        .num_sge = 1,
        .remote_addr = stream->sge.addr + stream->half,
        .rkey = mr.rkey,
    };
}

/* Keeps `depth` writes outstanding until at least `count` have completed, and returns how many. */
static unsigned stream_run(struct stream *stream, uint64_t depth, unsigned count)
{
    struct ibv_wc completions[POLL_BATCH];
    unsigned done = 0;

    while (done < count) {
        int polled;

        for (; stream->outstanding < depth; stream->outstanding++)
            check(verbsd_post_send(stream->client.verbsd, stream->qp, &stream->request, NULL));
        polled = check(
            verbsd_poll_cq(stream->client.verbsd, stream->client.cq, POLL_BATCH, completions));
        for (int i = 0; i < polled; i++)
            if (completions[i].status != IBV_WC_SUCCESS)
                errx(1, "a write failed with status %d", completions[i].status);
        stream->outstanding -= polled;
        done += polled;
    }
    return done;
}

void measure_writes(uint64_t size, uint64_t depth)
{
    /* Completions come in bursts, so a pipelined sample spans several times the depth. */
    unsigned per_sample = depth == 1 ? 1 : 8 * depth;
    struct stream stream;
    struct samples samples;
    uint64_t since;

    stream_open(&stream, size, depth);
    stream_run(&stream, depth, 1);
    samples_begin(&samples, MAX_SAMPLES, SECONDS_PER_MEASURE);
    since = monotonic_ns();
    while (samples_add(&samples, &since, stream_run(&stream, depth, per_sample)) ||
           samples.count < MIN_SAMPLES)
        continue;
    if (memcmp(stream.buffer.addr, (char *)stream.buffer.addr + stream.half, size) != 0)
        errx(1, "the data did not arrive");
    samples_report(&samples);
}

/* Registers, has the daemon touch every page, and deregisters. */
void load_registration(uint64_t size, uint64_t unused)
{
    const uint64_t piece = MIN(size / 2, UINT64_C(1) << 30);
    struct stream stream;
    verbsd_buffer buffer;
    verbsd_mr mr;

    stream_open(&stream, 8, 1);
    check(verbsd_alloc_buffer(stream.client.verbsd, size, &buffer));
    pause_for_driver();
    check(
        verbsd_reg_mr(stream.client.verbsd, stream.client.pd, buffer.addr, size, ALL_ACCESS, &mr));
    for (uint64_t offset = 0; offset + 2 * piece <= size; offset += 2 * piece) {
        stream.sge = (struct ibv_sge){(uintptr_t)buffer.addr + offset, piece, mr.lkey};
        stream.request.remote_addr = stream.sge.addr + piece;
        stream.request.rkey = mr.rkey;
        stream_run(&stream, 1, 1);
    }
    check(verbsd_free_buffer(stream.client.verbsd, buffer));
}
