/*
 * Sends each caller's message back. It serves one caller after another, until it is stopped.
 *
 *     cc echo_server.c $(pkg-config --cflags --libs verbsd) && ./a.out PORT
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <verbsd_cm.h>

#define MESSAGE_SIZE 4096
#define TIMEOUT_MS 30000

static int echo(struct verbsd *verbsd, const struct verbsd_endpoint *caller, void *message)
{
    struct ibv_sge sge = {.addr = (uintptr_t)message, .length = MESSAGE_SIZE};
    struct ibv_recv_wr receive = {.sg_list = &sge, .num_sge = 1};
    struct verbsd_send_wr reply = {.opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1};
    struct ibv_wc received;
    verbsd_mr mr;

    if (verbsd_reg_mr(verbsd, caller->pd, message, MESSAGE_SIZE, IBV_ACCESS_LOCAL_WRITE, &mr))
        return -1;
    sge.lkey = mr.lkey;
    if (verbsd_post_recv(verbsd, caller->qp, &receive, NULL) ||
        verbsd_wait_cq(verbsd, caller->cq, TIMEOUT_MS, &received) < 0)
        return -1;
    sge.length = received.byte_len;
    if (verbsd_post_send(verbsd, caller->qp, &reply, NULL))
        return -1;
    /* The caller hangs up once it has the reply. */
    return verbsd_cm_get_event(verbsd, caller->channel, TIMEOUT_MS, &(struct verbsd_cm_event){0});
}

int main(int argc, char **argv)
{
    struct verbsd_endpoint listener = {0};
    struct verbsd *verbsd;
    verbsd_buffer buffer;
    int port;

    if (argc != 2)
        errx(2, "usage: echo_server PORT");
    if (verbsd_connect(NULL, &verbsd) || verbsd_alloc_buffer(verbsd, MESSAGE_SIZE, &buffer) ||
        (port = verbsd_listen(verbsd, NULL, strtoul(argv[1], NULL, 10), &listener)) < 0)
        errx(1, "%s", verbsd_last_error());
    printf("listening on port %d\n", port);
    fflush(stdout);

    for (;;) {
        struct verbsd_endpoint caller = {0};
        int result = verbsd_accept(verbsd, &listener, NULL, &caller);

        if (result < 0 && result != -ECONNABORTED)
            errx(1, "%s", verbsd_last_error());
        if (result < 0 || echo(verbsd, &caller, buffer.addr) < 0)
            warnx("%s", verbsd_last_error());
        verbsd_close_endpoint(verbsd, &caller);
    }
}
