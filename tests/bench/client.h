/* A client of a software device, for the measures. Any failure ends the program. */
#pragma once

#include <verbsd.h>

struct client {
    struct verbsd *verbsd;
    verbsd_context context;
    verbsd_pd pd;
    verbsd_cq cq;
};

int check(int result);
void client_open(struct client *client);
/* Adds a PD and a CQ with a channel. */
void client_add_queues(struct client *client, uint32_t cqe);
/* Two new QPs, connected to each other; gives the first. */
verbsd_qp client_connect_pair(struct client *client, uint32_t depth);
/* Says "ready 1", and waits for a line or the end of standard input. */
void pause_for_driver(void);
