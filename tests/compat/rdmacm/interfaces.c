/* What programs rely on in librdmacm, and Debian's own do not try. */
#include "tests/compat/rdmacm/link.h"

#include <fcntl.h>
#include <netdb.h>
#include <pthread.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

/* Time for a thread to do what it must not. */
#define GRACE_US 50000

#define assert_fails_with(call, error)                                                             \
    do {                                                                                           \
        errno = 0;                                                                                 \
        assert_int_equal(call, -1);                                                                \
        assert_int_equal(errno, error);                                                            \
    } while (0)

static struct link ends;

static int set_up(void **state)
{
    link_open(&ends);
    return 0;
}

static int tear_down(void **state)
{
    link_close(&ends);
    return 0;
}

static struct ibv_qp_attr query(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr created;
    struct ibv_qp_attr attr;
    int mask = IBV_QP_STATE | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC;

    assert_int_equal(ibv_query_qp(id->qp, &attr, mask, &created), 0);
    return attr;
}

static pthread_t start(void *(*body)(void *), void *argument)
{
    pthread_t thread;

    assert_int_equal(pthread_create(&thread, NULL, body, argument), 0);
    return thread;
}

static void ids_share_a_listed_context_and_a_pd(void **state)
{
    int count, matches = 0;
    struct ibv_context **contexts = rdma_get_devices(&count);

    assert_non_null(contexts);
    assert_null(contexts[count]);
    for (int i = 0; i < count; i++)
        matches += contexts[i] == ends.client->verbs;
    rdma_free_devices(contexts);
    assert_int_equal(matches, 1);
    assert_ptr_equal(ends.listener->verbs, ends.client->verbs);
    assert_ptr_equal(ends.listener->pd, ends.client->pd);
    assert_int_equal(ends.client->port_num, 1);
    assert_int_equal(ends.client->route.num_paths, 1);
    assert_in_range(ends.client->route.path_rec->mtu, IBV_MTU_256, IBV_MTU_4096);
}

static void a_connection_carries_its_terms_both_ways(void **state)
{
    struct rdma_conn_param asked = {"ask", 4, .responder_resources = 2, .initiator_depth = 4};
    struct rdma_conn_param given = {"give", 5, .responder_resources = RDMA_MAX_RESP_RES,
                                    .initiator_depth = 1};
    struct rdma_cm_event *event = link_request(&ends, &asked);

    assert_ptr_equal(event->listen_id, ends.listener);
    assert_ptr_equal(ends.server->context, &ends);
    assert_string_equal(event->param.conn.private_data, "ask");
    assert_int_equal(rdma_get_dst_port(ends.server), rdma_get_src_port(ends.client));
    assert_int_equal(rdma_get_dst_port(ends.client), rdma_get_src_port(ends.listener));
    rdma_ack_cm_event(event);
    event = link_accept(&ends, &given);
    assert_string_equal(event->param.conn.private_data, "give");
    rdma_ack_cm_event(event);

    assert_int_equal(query(ends.server).max_dest_rd_atomic, 4);
    assert_int_equal(query(ends.server).max_rd_atomic, 1);
    assert_int_equal(query(ends.client).max_dest_rd_atomic, 1);
    assert_int_equal(query(ends.client).max_rd_atomic, 4);
    expect_traffic(ends.server, ends.client);
    assert_int_equal(rdma_disconnect(ends.client), 0);
    assert_int_equal(query(ends.client).qp_state, IBV_QPS_ERR);
    expect_event(ends.server_channel, RDMA_CM_EVENT_DISCONNECTED);
}

static void a_rejection_has_its_data_and_flushes_the_qp(void **state)
{
    struct rdma_cm_event *event;

    rdma_ack_cm_event(link_request(&ends, NULL));
    assert_int_equal(rdma_reject(ends.server, "no", 3), 0);
    event = take_event(ends.client_channel, RDMA_CM_EVENT_REJECTED);
    assert_string_equal(event->param.conn.private_data, "no");
    rdma_ack_cm_event(event);
    assert_int_equal(query(ends.client).qp_state, IBV_QPS_ERR);
}

static void an_srq_serves_the_ids_extended_qp(void **state)
{
    struct ibv_srq_init_attr srq = {.attr = {.max_wr = 4, .max_sge = 1}};
    struct ibv_qp_init_attr_ex qp = {.cap = small_qp().cap, .qp_type = IBV_QPT_RC};

    rdma_ack_cm_event(link_request(&ends, NULL));
    assert_int_equal(rdma_create_srq(ends.server, NULL, &srq), 0);
    assert_int_equal(rdma_create_qp_ex(ends.server, &qp), 0);
    assert_ptr_equal(ends.server->qp->srq, ends.server->srq);
    assert_fails_with(rdma_create_qp_ex(ends.server, &qp), EINVAL);
    assert_int_equal(rdma_accept(ends.server, NULL), 0);
    expect_event(ends.client_channel, RDMA_CM_EVENT_ESTABLISHED);
    expect_traffic(ends.client, ends.server);
}

static void bad_calls_fail_and_leave_the_id_usable(void **state)
{
    char data[57] = {0};
    struct rdma_conn_param too_long = {data, sizeof(data)}, too_deep = {.initiator_depth = 254};
    struct ibv_qp_init_attr huge = small_qp();
    struct rdma_cm_id *id;

    huge.cap.max_send_sge = 1000000;
    assert_int_equal(rdma_create_qp(ends.client, NULL, &huge), -1);
    assert_true(!ends.client->send_cq && !ends.client->recv_cq_channel && !huge.send_cq);
    assert_fails_with(rdma_connect(ends.client, NULL), EINVAL);
    assert_fails_with(rdma_connect(ends.client, &too_deep), EINVAL);
    assert_fails_with(rdma_connect(ends.client, &too_long), EINVAL);
    assert_fails_with(rdma_get_request(ends.listener, &id), EINVAL);
    assert_fails_with(rdma_ack_cm_event(NULL), EINVAL);
    link_connect(&ends);

    assert_int_equal(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP), 0);
    assert_fails_with(rdma_create_qp(id, NULL, &huge), EINVAL);
    assert_fails_with(rdma_disconnect(id), EINVAL);
    assert_fails_with(rdma_bind_addr(id, &(struct sockaddr){AF_IB}), EAFNOSUPPORT);
    assert_fails_with(rdma_bind_addr(id, rdma_get_local_addr(ends.listener)), EADDRINUSE);
    assert_int_equal(rdma_destroy_id(id), 0);
}

static void options_are_checked_and_take_effect(void **state)
{
    struct sockaddr_in address = ends.listener->route.addr.src_sin;
    struct rdma_cm_id *ids[2];
    int on = 1;

    address.sin_port = 0;
    for (int i = 0; i < 2; i++) {
        assert_int_equal(rdma_create_id(NULL, &ids[i], NULL, RDMA_PS_TCP), 0);
        assert_int_equal(
            rdma_set_option(ids[i], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &on, sizeof(on)), 0);
        assert_int_equal(rdma_bind_addr(ids[i], (struct sockaddr *)&address), 0);
        address.sin_port = rdma_get_src_port(ids[i]);
        assert_int_not_equal(address.sin_port, 0);
    }
    assert_fails_with(rdma_set_option(ids[0], RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &on, 4), EINVAL);
    assert_fails_with(rdma_set_option(ids[0], RDMA_OPTION_ID, 99, &on, sizeof(on)), ENOSYS);
    rdma_destroy_id(ids[0]);
    rdma_destroy_id(ids[1]);
}

static void an_id_migrates_with_its_waiting_events(void **state)
{
    link_connect(&ends);
    assert_int_equal(rdma_disconnect(ends.client), 0);
    assert_int_equal(rpoll(&(struct pollfd){ends.server_channel->fd, POLLIN}, 1, -1), 1);
    assert_int_equal(rdma_migrate_id(ends.server, NULL), 0);
    assert_int_equal(rpoll(&(struct pollfd){ends.server_channel->fd, POLLIN}, 1, 0), 0);
    assert_fails_with(rdma_migrate_id(ends.server, NULL), EINVAL);
    assert_int_equal(rdma_disconnect(ends.server), 0);
    assert_int_equal(ends.server->event->event, RDMA_CM_EVENT_DISCONNECTED);
    assert_int_equal(rdma_migrate_id(ends.server, ends.server_channel), 0);
    assert_ptr_equal(ends.server->channel, ends.server_channel);
    assert_null(ends.server->event);
}

static struct rdma_cm_id *make_endpoint(int flags, uint16_t port)
{
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *address;
    struct ibv_qp_init_attr attr = small_qp();
    struct rdma_cm_id *id;
    char service[8];

    snprintf(service, sizeof(service), "%u", port);
    assert_int_equal(rdma_getaddrinfo(test_host(), service, &hints, &address), 0);
    assert_int_equal(rdma_create_ep(&id, address, NULL, &attr), 0);
    rdma_freeaddrinfo(address);
    return id;
}

static void *accept_one(void *listener)
{
    struct rdma_cm_id *id;

    return rdma_get_request(listener, &id) == 0 && rdma_accept(id, NULL) == 0 ? id : NULL;
}

static void endpoints_connect_or_are_refused(void **state)
{
    struct rdma_cm_id *listener = make_endpoint(RAI_PASSIVE, 0), *client;
    uint16_t port = ntohs(rdma_get_src_port(listener));
    pthread_t thread;
    void *server;

    client = make_endpoint(0, port);
    assert_fails_with(rdma_connect(client, NULL), ECONNREFUSED);
    assert_int_equal(client->event->event, RDMA_CM_EVENT_REJECTED);
    rdma_destroy_ep(client);

    assert_int_equal(rdma_listen(listener, 0), 0);
    thread = start(accept_one, listener);
    client = make_endpoint(0, port);
    assert_int_equal(rdma_connect(client, NULL), 0);
    pthread_join(thread, &server);
    assert_non_null(server);
    rdma_destroy_ep(listener);
    expect_traffic(client, server);
    rdma_destroy_ep(client);
    rdma_destroy_ep(server);
}

static void addresses_follow_their_hints(void **state)
{
    struct rdma_addrinfo hints = {RAI_PASSIVE | RAI_NUMERICHOST, .ai_port_space = RDMA_PS_UDP};
    struct rdma_addrinfo *found;

    assert_int_equal(rdma_getaddrinfo("::1", "7471", &hints, &found), 0);
    assert_int_equal(found->ai_family, AF_INET6);
    assert_int_equal(found->ai_qp_type, IBV_QPT_UD);
    assert_int_equal(found->ai_src_len, sizeof(struct sockaddr_in6));
    assert_int_equal(((struct sockaddr_in6 *)found->ai_src_addr)->sin6_port, htons(7471));
    assert_null(found->ai_dst_addr);
    rdma_freeaddrinfo(found);
    assert_int_equal(rdma_getaddrinfo("no number", NULL, &hints, &found), EAI_NONAME);
    hints = (struct rdma_addrinfo){RAI_FAMILY | RAI_NUMERICHOST, AF_IB};
    assert_int_equal(rdma_getaddrinfo("::1", NULL, &hints, &found), EAI_FAMILY);
    assert_fails_with(rdma_getaddrinfo(NULL, NULL, NULL, &found), EINVAL);
}

static atomic_int wait_error;

static void *wait_in_vain(void *channel)
{
    static struct rdma_cm_event *event;

    wait_error = rdma_get_cm_event(channel, &event) ? errno : -1;
    return NULL;
}

static void do_nothing(int number)
{
}

static void a_channel_blocks_until_a_signal_or_told_not_to(void **state)
{
    struct sigaction action = {.sa_handler = do_nothing, .sa_flags = SA_RESTART};
    struct rdma_cm_event *event;
    pthread_t thread;

    wait_error = 0;
    sigaction(SIGUSR1, &action, NULL);
    thread = start(wait_in_vain, ends.server_channel);
    for (int i = 0; i < 2; i++) {
        pthread_kill(thread, SIGUSR1);
        usleep(GRACE_US);
    }
    assert_int_equal(wait_error, 0);
    action.sa_flags = 0;
    sigaction(SIGUSR1, &action, NULL);
    for (; !wait_error; usleep(1000))
        pthread_kill(thread, SIGUSR1);
    pthread_join(thread, NULL);
    assert_int_equal(wait_error, EINTR);

    assert_int_equal(fcntl(ends.server_channel->fd, F_SETFL, O_NONBLOCK), 0);
    /* A call that does not wait cannot be interrupted. */
    sigaction(SIGALRM, &action, NULL);
    ualarm(500, 500);
    errno = 0;
    for (int i = 0; i < 50000 && errno != EINTR; i++)
        assert_int_equal(rdma_get_cm_event(ends.server_channel, &event), -1);
    ualarm(0, 0);
    assert_int_equal(errno, EAGAIN);
    link_connect(&ends);
}

static void a_waiter_outlasts_its_channel_and_can_be_cancelled(void **state)
{
    struct rdma_event_channel *doomed = rdma_create_event_channel();
    pthread_t threads[2];
    void *result;

    wait_error = 0;
    threads[0] = start(wait_in_vain, doomed);
    threads[1] = start(wait_in_vain, ends.server_channel);
    usleep(GRACE_US);
    rdma_destroy_event_channel(doomed);
    usleep(GRACE_US);
    for (int i = 0; i < 2; i++) {
        pthread_cancel(threads[i]);
        pthread_join(threads[i], &result);
        assert_ptr_equal(result, PTHREAD_CANCELED);
    }
    link_connect(&ends);
}

static atomic_bool is_acknowledged;

static void *acknowledge_late(void *event)
{
    usleep(GRACE_US);
    is_acknowledged = true;
    rdma_ack_cm_event(event);
    return NULL;
}

static void a_destroy_waits_for_the_acknowledgement(void **state)
{
    pthread_t thread = start(acknowledge_late, link_request(&ends, NULL));

    assert_int_equal(rdma_destroy_id(ends.listener), 0);
    ends.listener = NULL;
    assert_true(is_acknowledged);
    pthread_join(thread, NULL);
}

static bool use_and_destroy_in_child(void)
{
    struct sockaddr_in address = ends.listener->route.addr.src_sin;
    struct rdma_cm_event *event;
    struct rdma_cm_id *id;

    address.sin_port = 0;
    if (rdma_get_cm_event(ends.server_channel, &event) == 0 || errno != EACCES ||
        rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) ||
        rdma_bind_addr(id, (struct sockaddr *)&address) || id->verbs == ends.client->verbs)
        return false;
    link_close(&ends);
    return ibv_alloc_pd(id->verbs) != NULL;
}

static void a_forked_child_starts_anew_and_spares_its_parent(void **state)
{
    pid_t child;
    int status;

    link_connect(&ends);
    child = fork();
    if (child == 0)
        _exit(!use_and_destroy_in_child());
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    expect_traffic(ends.client, ends.server);
    assert_int_equal(rdma_disconnect(ends.client), 0);
    expect_event(ends.server_channel, RDMA_CM_EVENT_DISCONNECTED);
}

static void rselect_takes_ordinary_descriptors(void **state)
{
    int fd = ends.client_channel->fd;
    fd_set readable;

    rdma_ack_cm_event(link_request(&ends, NULL));
    FD_ZERO(&readable);
    FD_SET(fd, &readable);
    assert_int_equal(rselect(fd + 1, &readable, NULL, NULL, &(struct timeval){0}), 0);
    assert_int_equal(rdma_reject(ends.server, NULL, 0), 0);
    FD_SET(fd, &readable);
    assert_int_equal(rselect(fd + 1, &readable, NULL, NULL, NULL), 1);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(ids_share_a_listed_context_and_a_pd),
        CASE(a_connection_carries_its_terms_both_ways),
        CASE(a_rejection_has_its_data_and_flushes_the_qp),
        CASE(an_srq_serves_the_ids_extended_qp),
        CASE(bad_calls_fail_and_leave_the_id_usable),
        CASE(options_are_checked_and_take_effect),
        CASE(an_id_migrates_with_its_waiting_events),
        CASE(endpoints_connect_or_are_refused),
        cmocka_unit_test(addresses_follow_their_hints),
        CASE(a_channel_blocks_until_a_signal_or_told_not_to),
        CASE(a_waiter_outlasts_its_channel_and_can_be_cancelled),
        CASE(a_destroy_waits_for_the_acknowledgement),
        CASE(a_forked_child_starts_anew_and_spares_its_parent),
        CASE(rselect_takes_ordinary_descriptors),
    };

    return cmocka_run_group_tests(cases, NULL, NULL);
}
