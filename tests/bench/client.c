#include "tests/bench/client.h"

#include "tests/bench/measures.h"
#include "tests/bench/samples.h"

#include <err.h>
#include <stdio.h>

int check(int result)
{
    if (result < 0)
        errx(1, "%s", verbsd_last_error());
    return result;
}

void client_open(struct client *client)
{
    check(verbsd_connect(NULL, &client->verbsd));
    check(verbsd_open_device(client->verbsd, options.device, &client->context));
}

void client_add_queues(struct client *client, uint32_t cqe)
{
    struct verbsd_cq_attr attr = {0};

    check(verbsd_alloc_pd(client->verbsd, client->context, &client->pd));
    check(verbsd_create_channel(client->verbsd, client->context, &attr.channel));
    check(verbsd_create_cq(client->verbsd, client->context, cqe, &attr, &client->cq));
}

verbsd_qp client_connect_pair(struct client *client, uint32_t depth)
{
    struct verbsd_qp_attr attr = {
        .type = IBV_QPT_RC,
        .pd = client->pd,
        .send_cq = client->cq,
        .recv_cq = client->cq,
        .cap = {.max_send_wr = depth, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
    };
    struct verbsd_qp_address addresses[2];
    verbsd_qp qps[2];

    for (int i = 0; i < 2; i++) {
        check(verbsd_create_qp(client->verbsd, &attr, &qps[i]));
        check(verbsd_prepare_qp(client->verbsd, qps[i], &addresses[i]));
    }
    for (int i = 0; i < 2; i++)
        check(verbsd_connect_qp(client->verbsd, qps[i], &addresses[1 - i]));
    return qps[0];
}

void pause_for_driver(void)
{
    report("ready", 1);
    getchar();
}
