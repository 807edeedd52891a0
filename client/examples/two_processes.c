/*
 * Two processes connect a pair of RC QPs, and the child sends a greeting to the parent.
 *
 *     cc two_processes.c $(pkg-config --cflags --libs verbsd) && ./a.out [DEVICE]
 */
#include <err.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <verbsd.h>

#define MESSAGE_SIZE 64
#define TIMEOUT_MS 30000

static void check(int result)
{
    if (result < 0)
        errx(1, "%s", verbsd_last_error());
}

/* Any means will do to swap addresses; programs on two hosts would use TCP. */
static void swap(int peer, struct verbsd_qp_address *address)
{
    if (write(peer, address, sizeof(*address)) != sizeof(*address) ||
        read(peer, address, sizeof(*address)) != sizeof(*address))
        errx(1, "the other process is gone");
}

static void run(const char *device, int peer, int is_sender)
{
    struct verbsd *verbsd;
    struct verbsd_qp_address address;
    verbsd_context context;
    verbsd_buffer buffer;
    verbsd_pd pd;
    verbsd_mr mr;
    verbsd_cq cq;
    verbsd_qp qp;

    check(verbsd_connect(NULL, &verbsd));
    check(verbsd_open_device(verbsd, device, &context));
    check(verbsd_alloc_pd(verbsd, context, &pd));
    check(verbsd_alloc_buffer(verbsd, MESSAGE_SIZE, &buffer));
    check(verbsd_reg_mr(verbsd, pd, buffer.addr, MESSAGE_SIZE, IBV_ACCESS_LOCAL_WRITE, &mr));
    check(verbsd_create_cq(verbsd, context, 2, NULL, &cq));

    struct verbsd_qp_attr attr = {
        .type = IBV_QPT_RC,
        .pd = pd,
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
    };
    check(verbsd_create_qp(verbsd, &attr, &qp));
    check(verbsd_prepare_qp(verbsd, qp, &address));
    swap(peer, &address);
    check(verbsd_connect_qp(verbsd, qp, &address));
    swap(peer, &address); /* Only to learn that the other end is connected too. */

    struct ibv_sge sge = {.addr = (uintptr_t)buffer.addr, .length = MESSAGE_SIZE, .lkey = mr.lkey};
    if (is_sender) {
        struct verbsd_send_wr request = {
            .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED, .sg_list = &sge, .num_sge = 1};

        snprintf(buffer.addr, MESSAGE_SIZE, "hello from process %d", getpid());
        check(verbsd_post_send(verbsd, qp, &request, NULL));
        check(verbsd_wait_cq(verbsd, cq, TIMEOUT_MS, NULL));
    } else {
        struct ibv_recv_wr request = {.sg_list = &sge, .num_sge = 1};

        check(verbsd_post_recv(verbsd, qp, &request, NULL));
        check(verbsd_wait_cq(verbsd, cq, TIMEOUT_MS, NULL));
        printf("process %d received: %s\n", getpid(), (char *)buffer.addr);
    }
    swap(peer, &address); /* Neither leaves before the other has its completion. */

    check(verbsd_free_buffer(verbsd, buffer));
    verbsd_disconnect(verbsd); /* The daemon destroys all the rest. */
}

int main(int argc, char **argv)
{
    int ends[2], status = 0;
    pid_t child;

    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) < 0)
        err(1, "socketpair");
    child = fork();
    if (child < 0)
        err(1, "fork");
    close(ends[child != 0]);
    run(argc > 1 ? argv[1] : NULL, ends[child == 0], child == 0);
    if (child)
        waitpid(child, &status, 0);
    return status != 0;
}
