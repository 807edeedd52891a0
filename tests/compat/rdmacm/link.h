/* Both ends of a connection in one thread, by plain librdmacm calls that cmocka checks. */
#pragma once

#include <rdma/rdma_verbs.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#include <cmocka.h>

struct link {
    struct rdma_event_channel *client_channel, *server_channel;
    struct rdma_cm_id *listener, *client, *server;
};

/* $VERBSD_TEST_ADDRESS, or else loopback. */
const char *test_host(void);
struct ibv_qp_init_attr small_qp(void);

/* Makes a listener on a free port, and a client with a route to it and no QP. */
void link_open(struct link *link);
/* Destroys the members that are not NULL. */
void link_close(struct link *link);
/* The client connects with a new QP. Gives the request, whose id is now `server`. */
struct rdma_cm_event *link_request(struct link *link, struct rdma_conn_param *param);
/* The server accepts with a new QP. Gives the client's event. */
struct rdma_cm_event *link_accept(struct link *link, struct rdma_conn_param *param);
void link_connect(struct link *link);

struct rdma_cm_event *take_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type);
void expect_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type);
/* Sends a message, by the PDs and CQs that the library made. */
void expect_traffic(struct rdma_cm_id *sender, struct rdma_cm_id *receiver);
