/* What libverbsd adds to the protocol: descriptors, user data, and the blocking calls. */
#include "tests/library/fixture.h"

#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <verbsd_cm.h>

static struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
}

static bool is_readable(verbsd_cm_channel channel)
{
    return poll(&(struct pollfd){.fd = channel.fd, .events = POLLIN}, 1, 0) == 1;
}

static void expect_event(struct verbsd *verbsd, verbsd_cm_channel channel,
                         enum rdma_cm_event_type type, struct verbsd_cm_event *event)
{
    expect_ok(verbsd_cm_get_event(verbsd, channel, 0, event));
    assert_string_equal(verbsd_cm_event_name(event->type), verbsd_cm_event_name(type));
}

/* Leaves RDMA_CM_EVENT_ADDR_RESOLVED waiting. */
static verbsd_cm_id resolving_id(struct verbsd *verbsd, verbsd_cm_channel channel, uint16_t port)
{
    struct sockaddr_in address = loopback(port);
    verbsd_cm_id id;

    expect_ok(verbsd_cm_create_id(verbsd, channel, RDMA_PS_TCP, &id));
    expect_ok(verbsd_cm_resolve_addr(verbsd, id, NULL, (struct sockaddr *)&address, DEADLINE_MS));
    return id;
}

static void the_descriptor_is_readable_only_while_an_event_waits(void **state)
{
    struct verbsd *verbsd = ((struct client *)*state)->verbsd;
    struct verbsd_cm_event event = {0};
    verbsd_cm_channel channel, other;
    verbsd_cm_id ids[3];

    expect_ok(verbsd_cm_create_channel(verbsd, &channel));
    expect_ok(verbsd_cm_create_channel(verbsd, &other));
    expect_error(verbsd_cm_get_event(verbsd, channel, 0, &event), EAGAIN, "no event");
    for (size_t i = 0; i < ARRAY_SIZE(ids); i++)
        ids[i] = resolving_id(verbsd, channel, 7471);
    assert_int_equal(verbsd_destroy(verbsd, ids[0].id, 0, NULL), 1);
    expect_event(verbsd, channel, RDMA_CM_EVENT_ADDR_RESOLVED, &event);
    assert_int_equal(event.id.id, ids[1].id);
    assert_string_equal(event.route.device, "soft0");
    assert_true(is_readable(channel));

    expect_ok(verbsd_cm_migrate_id(verbsd, ids[2], other));
    assert_false(is_readable(channel));
    assert_true(is_readable(other));
    assert_int_equal(verbsd_destroy(verbsd, channel.id, 0, NULL), 2);
    expect_error(verbsd_set_user_data(verbsd, ids[1].id, NULL), ESTALE, "destroyed");
    expect_ok(verbsd_set_user_data(verbsd, ids[2].id, NULL));
    assert_int_equal(verbsd_destroy(verbsd, ids[2].id, 0, NULL), 1);
    assert_false(is_readable(other));
}

static void a_request_brings_a_new_id_with_the_listeners_data(void **state)
{
    struct verbsd *verbsd = ((struct client *)*state)->verbsd;
    struct rdma_conn_param param = {.private_data = "hello", .private_data_len = 6, .qp_num = 9};
    struct verbsd_endpoint listener = {0};
    struct verbsd_cm_event event = {0};
    int port = verbsd_listen(verbsd, "127.0.0.1", 0, &listener);
    verbsd_cm_id caller = resolving_id(verbsd, listener.channel, port);
    void *user_data;

    expect_ok(verbsd_set_user_data(verbsd, listener.id.id, &listener));
    expect_event(verbsd, listener.channel, RDMA_CM_EVENT_ADDR_RESOLVED, &event);
    expect_ok(verbsd_cm_resolve_route(verbsd, caller, DEADLINE_MS));
    expect_event(verbsd, listener.channel, RDMA_CM_EVENT_ROUTE_RESOLVED, &event);
    assert_true(event.route.has_path);
    assert_int_equal(ntohs(event.route.path.dlid), 1);
    expect_error(verbsd_cm_connect(verbsd, caller, NULL), EINVAL, "parameters");
    expect_ok(verbsd_cm_connect(verbsd, caller, &param));

    expect_event(verbsd, listener.channel, RDMA_CM_EVENT_CONNECT_REQUEST, &event);
    assert_int_equal(event.listen_id.id, listener.id.id);
    assert_ptr_equal(event.user_data, &listener);
    assert_string_equal(event.conn.private_data, "hello");
    assert_int_equal(event.conn.qp_num, 9);
    assert_int_equal(ntohs(((struct sockaddr_in *)&event.route.source)->sin_port), port);
    expect_ok(verbsd_get_user_data(verbsd, event.id.id, &user_data));
    assert_ptr_equal(user_data, &listener);

    expect_ok(verbsd_cm_reject(verbsd, event.id, "no", 3));
    expect_event(verbsd, listener.channel, RDMA_CM_EVENT_REJECTED, &event);
    assert_string_equal(event.conn.private_data, "no");
    assert_null(event.user_data);
    expect_error(verbsd_cm_bind(verbsd, caller, &(struct sockaddr){.sa_family = AF_IB}),
                 EAFNOSUPPORT, "family 27");
}

static void blocking_calls_that_fail_leave_nothing(void **state)
{
    struct verbsd *verbsd = ((struct client *)*state)->verbsd;
    struct verbsd_endpoint_attr brief = {.timeout_ms = 20};
    struct verbsd_endpoint listener = {0}, endpoint = {0};
    int port = verbsd_listen(verbsd, NULL, 0, &listener);

    expect_error(verbsd_listen(verbsd, NULL, port, &endpoint), EADDRINUSE, "in use");
    expect_error(verbsd_accept(verbsd, &listener, &brief, &endpoint), ETIMEDOUT, "20 ms");
    expect_error(verbsd_connect_to(verbsd, "::1", port, &brief, &endpoint), ETIMEDOUT, "20 ms");
    expect_error(verbsd_accept(verbsd, &listener, NULL, &endpoint), ECONNABORTED, "gave up");
    assert_int_equal(verbsd_destroy(verbsd, listener.channel.id, 0, NULL), 2);
    expect_error(verbsd_connect_to(verbsd, "::1", port, NULL, &endpoint), ECONNREFUSED, "nobody");
    expect_error(verbsd_connect_to(verbsd, "198.51.100.1", port, NULL, &endpoint), EHOSTUNREACH,
                 "soft0");
    assert_int_equal(endpoint.id.id, 0);
}

struct acceptor {
    struct verbsd *verbsd;
    struct verbsd_endpoint listener, accepted;
};

static void *accept_one(void *data)
{
    struct acceptor *acceptor = data;

    require(!verbsd_accept(acceptor->verbsd, &acceptor->listener, NULL, &acceptor->accepted));
    return NULL;
}

static void a_programs_own_qp_is_connected_and_kept(void **state)
{
    struct client *client = *state;
    struct acceptor acceptor = {.verbsd = client->verbsd};
    struct verbsd_qp_attr wanted = {.type = IBV_QPT_RC, .pd = client->pd, .cap = {1, 1, 1, 1, 0}};
    struct verbsd_endpoint_attr attr = {.timeout_ms = DEADLINE_MS};
    struct verbsd_endpoint endpoint = {0};
    struct verbsd_cm_event event = {0};
    struct ibv_qp_attr actual;
    int port = verbsd_listen(client->verbsd, NULL, 0, &acceptor.listener);
    pthread_t thread;

    expect_ok(verbsd_create_cq(client->verbsd, client->context, 2, NULL, &wanted.send_cq));
    wanted.recv_cq = wanted.send_cq;
    expect_ok(verbsd_create_qp(client->verbsd, &wanted, &attr.qp));
    assert_int_equal(pthread_create(&thread, NULL, accept_one, &acceptor), 0);
    expect_ok(verbsd_connect_to(client->verbsd, "127.0.0.1", port, &attr, &endpoint));
    pthread_join(thread, NULL);

    expect_ok(verbsd_close_endpoint(client->verbsd, &endpoint));
    expect_event(client->verbsd, acceptor.accepted.channel, RDMA_CM_EVENT_DISCONNECTED, &event);
    expect_ok(verbsd_query_qp(client->verbsd, attr.qp, &actual));
    assert_int_equal(actual.qp_state, IBV_QPS_RTS);
    assert_int_equal(actual.dest_qp_num, acceptor.accepted.qp.qp_num);
    assert_true(actual.qp_access_flags & IBV_ACCESS_REMOTE_READ);
    expect_ok(verbsd_close_endpoint(client->verbsd, &acceptor.accepted));
    expect_error(verbsd_query_qp(client->verbsd, acceptor.accepted.qp, &actual), ESTALE, "");
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, client_setup, client_teardown)
    const struct CMUnitTest tests[] = {
        TEST(the_descriptor_is_readable_only_while_an_event_waits),
        TEST(a_request_brings_a_new_id_with_the_listeners_data),
        TEST(blocking_calls_that_fail_leave_nothing),
        TEST(a_programs_own_qp_is_connected_and_kept),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
