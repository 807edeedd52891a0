/*
 * Sends a message to echo_server, and prints the reply.
 *
 *     cc echo_client.c $(pkg-config --cflags --libs verbsd) && ./a.out HOST PORT MESSAGE
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <verbsd_cm.h>

#define MESSAGE_SIZE 4096UL
#define TIMEOUT_MS 30000

static void check(int result)
{
    if (result < 0)
        errx(1, "%s", verbsd_last_error());
}

int main(int argc, char **argv)
{
    struct verbsd_endpoint server = {0};
    struct verbsd *verbsd;
    verbsd_buffer buffer;
    verbsd_mr mr;

    if (argc != 4)
        errx(2, "usage: echo_client HOST PORT MESSAGE");
    check(verbsd_connect(NULL, &verbsd));
    check(verbsd_connect_to(verbsd, argv[1], strtoul(argv[2], NULL, 10), NULL, &server));
    check(verbsd_alloc_buffer(verbsd, 2 * MESSAGE_SIZE, &buffer));
    check(verbsd_reg_mr(verbsd, server.pd, buffer.addr, 2 * MESSAGE_SIZE, IBV_ACCESS_LOCAL_WRITE,
                        &mr));

    char *message = buffer.addr, *reply = message + MESSAGE_SIZE;
    struct ibv_sge out = {(uintptr_t)message, MESSAGE_SIZE, mr.lkey};
    struct ibv_sge in = {(uintptr_t)reply, MESSAGE_SIZE, mr.lkey};
    struct verbsd_send_wr send = {.opcode = IBV_WR_SEND, .sg_list = &out, .num_sge = 1};
    struct ibv_recv_wr receive = {.sg_list = &in, .num_sge = 1};

    snprintf(message, MESSAGE_SIZE, "%s", argv[3]);
    check(verbsd_post_recv(verbsd, server.qp, &receive, NULL));
    check(verbsd_post_send(verbsd, server.qp, &send, NULL));
    check(verbsd_wait_cq(verbsd, server.cq, TIMEOUT_MS, NULL));
    printf("%.*s\n", (int)MESSAGE_SIZE, reply);

    check(verbsd_free_buffer(verbsd, buffer));
    verbsd_disconnect(verbsd); /* The daemon tells the server, and destroys all the rest. */
    return 0;
}
