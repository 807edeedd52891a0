/*
 * A client for the tests of cleanup. It takes an object of every kind, prints "ready", and then:
 *   idle      waits to be killed
 *   traffic   keeps work in flight until it is killed, or the daemon goes
 *   removal   waits for its device to be removed, and checks what it is told
 */
#include "tests/conformance/fixture/holdings.h"

enum {
    LIFETIME_S = 120
};

static void announce(void)
{
    puts("ready");
    fflush(stdout);
}

static void keep_busy(void)
{
    struct ibv_sge sge = sge_of(near, 0, MEMORY_SIZE);
    struct verbsd_send_wr request =
        WR(RDMA_WRITE, AT(far, 0), .sg_list = &sge, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED);

    for (int i = 0; i < QUEUE_DEPTH; i++)
        post_as_is(near, request);
    for (uint64_t done = 0; verbsd_wait_cq(near->connection, near->cq, -1, NULL) == 0; done++) {
        if (done == QUEUE_DEPTH)
            announce();
        request.opcode = done % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
        if (verbsd_post_send(near->connection, near->qp, &request, NULL) < 0)
            break;
    }
}

static void see_removal(struct peer *peer)
{
    struct verbsd_async_event event = {0};
    struct ibv_wc wc;
    verbsd_pd pd;
    int result;

    /* The port may be seen to go down first. */
    do
        OK(verbsd_get_async_event(peer->connection, peer->context, -1, &event));
    while (event.type == IBV_EVENT_PORT_ERR || event.type == IBV_EVENT_GID_CHANGE);
    GIVES(IBV_EVENT_DEVICE_FATAL, event.type);
    GIVES(true, event.id == peer->context.id);

    do
        result = verbsd_wait_cq(peer->connection, peer->cq, PATIENCE_MS, &wc);
    while (result == 0 || result == -EIO);
    GIVES(-ENODEV, result);
    GIVES(-ESTALE, verbsd_alloc_pd(peer->connection, peer->context, &pd));
    GIVES(-ESTALE, set_state(peer, IBV_QPS_ERR));
    GIVES(true, verbsd_post_send(peer->connection, peer->qp, &WR(SEND), NULL) < 0);
}

static void outlive_device(void)
{
    post(near, 0, 8, WR(SEND)); /* retries for want of a receive */
    announce();
    see_removal(near);
    see_removal(far);
    /* The test now looks at what the daemon holds, and closes our input when it has. */
    announce();
    getchar();
    GIVES(0, destroy(near, near->context.id));
    OK(verbsd_open_device(near->connection, "soft0", &near->context));
    check_all_memory();
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: holder DEVICE idle|traffic|removal\n");
        return 2;
    }
    alarm(LIFETIME_S);
    device_name = argv[1];
    open_peers();
    hold_every_kind();
    if (strcmp(argv[2], "removal") == 0) {
        outlive_device();
    } else if (strcmp(argv[2], "traffic") == 0) {
        keep_busy();
    } else {
        announce();
        pause();
    }
    close_peers();
    return EXIT_SUCCESS;
}
