#include "tests/compat/rdmacm/link.h"

#include <poll.h>
#include <stdlib.h>

#define DEADLINE_MS 60000

const char *test_host(void)
{
    return getenv("VERBSD_TEST_ADDRESS") ?: "127.0.0.1";
}

struct ibv_qp_init_attr small_qp(void)
{
    return (struct ibv_qp_init_attr){.cap = {4, 4, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
}

struct rdma_cm_event *take_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;

    assert_int_equal(poll(&(struct pollfd){channel->fd, POLLIN}, 1, DEADLINE_MS), 1);
    assert_int_equal(rdma_get_cm_event(channel, &event), 0);
    assert_string_equal(rdma_event_str(event->event), rdma_event_str(type));
    return event;
}

void expect_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
    assert_int_equal(rdma_ack_cm_event(take_event(channel, type)), 0);
}

void link_open(struct link *link)
{
    struct rdma_addrinfo *address;

    *link = (struct link){rdma_create_event_channel(), rdma_create_event_channel()};
    assert_true(link->client_channel && link->server_channel);
    assert_int_equal(rdma_getaddrinfo(test_host(), NULL, NULL, &address), 0);
    assert_int_equal(rdma_create_id(link->server_channel, &link->listener, link, RDMA_PS_TCP), 0);
    assert_int_equal(rdma_bind_addr(link->listener, address->ai_dst_addr), 0);
    assert_int_equal(rdma_listen(link->listener, 0), 0);
    rdma_freeaddrinfo(address);

    assert_int_equal(rdma_create_id(link->client_channel, &link->client, NULL, RDMA_PS_TCP), 0);
    assert_int_equal(
        rdma_resolve_addr(link->client, NULL, rdma_get_local_addr(link->listener), DEADLINE_MS), 0);
    expect_event(link->client_channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    assert_int_equal(rdma_resolve_route(link->client, DEADLINE_MS), 0);
    expect_event(link->client_channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

void link_close(struct link *link)
{
    struct rdma_cm_id *ids[] = {link->client, link->server, link->listener};

    for (size_t i = 0; i < sizeof(ids) / sizeof(struct rdma_cm_id *); i++)
        if (ids[i])
            rdma_destroy_ep(ids[i]);
    rdma_destroy_event_channel(link->client_channel);
    rdma_destroy_event_channel(link->server_channel);
}

struct rdma_cm_event *link_request(struct link *link, struct rdma_conn_param *param)
{
    struct ibv_qp_init_attr attr = small_qp();
    struct rdma_cm_event *request;

    assert_int_equal(rdma_create_qp(link->client, NULL, &attr), 0);
    assert_int_equal(rdma_connect(link->client, param), 0);
    request = take_event(link->server_channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    link->server = request->id;
    return request;
}

struct rdma_cm_event *link_accept(struct link *link, struct rdma_conn_param *param)
{
    struct ibv_qp_init_attr attr = small_qp();
    struct rdma_cm_event *established;

    assert_int_equal(rdma_create_qp(link->server, NULL, &attr), 0);
    assert_int_equal(rdma_accept(link->server, param), 0);
    established = take_event(link->client_channel, RDMA_CM_EVENT_ESTABLISHED);
    expect_event(link->server_channel, RDMA_CM_EVENT_ESTABLISHED);
    return established;
}

void link_connect(struct link *link)
{
    rdma_ack_cm_event(link_request(link, NULL));
    rdma_ack_cm_event(link_accept(link, NULL));
}

void expect_traffic(struct rdma_cm_id *sender, struct rdma_cm_id *receiver)
{
    char(*text)[8] = calloc(2, sizeof(*text));
    struct ibv_mr *from = rdma_reg_msgs(sender, text[0], sizeof(*text));
    struct ibv_mr *to = rdma_reg_msgs(receiver, text[1], sizeof(*text));
    struct ibv_wc completion;

    assert_true(from && to);
    strcpy(text[0], "hello");
    assert_int_equal(rdma_post_recv(receiver, NULL, text[1], sizeof(*text), to), 0);
    assert_int_equal(rdma_post_send(sender, NULL, text[0], sizeof(*text), from, 0), 0);
    assert_int_equal(rdma_get_send_comp(sender, &completion), 1);
    assert_int_equal(completion.status, IBV_WC_SUCCESS);
    assert_int_equal(rdma_get_recv_comp(receiver, &completion), 1);
    assert_string_equal(text[1], "hello");
    assert_int_equal(rdma_dereg_mr(from), 0);
    assert_int_equal(rdma_dereg_mr(to), 0);
    free(text);
}
