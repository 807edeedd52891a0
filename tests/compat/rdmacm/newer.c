/* The calls of RDMACM_1.4 and RDMACM_1.5. */
#include "client/compat/rdmacm/newer.h"

#include "tests/compat/rdmacm/link.h"

#include <poll.h>
#include <rdma/rsocket.h>

#define USER ((enum rdma_cm_event_type)18)
#define ADDRINFO_RESOLVED ((enum rdma_cm_event_type)16)
#define DEADLINE_MS 30000

static struct rdma_event_channel *channel;
static struct rdma_cm_id *id;

static int set_up(void **state)
{
    channel = rdma_create_event_channel();
    return channel ? rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) : -1;
}

static int tear_down(void **state)
{
    int result = rdma_destroy_id(id);

    rdma_destroy_event_channel(channel);
    return result;
}

static void expect_user_event(struct rdma_event_channel *from, int status, uint64_t argument)
{
    struct rdma_cm_event *event;

    assert_int_equal(poll(&(struct pollfd){from->fd, POLLIN}, 1, DEADLINE_MS), 1);
    assert_int_equal(rdma_get_cm_event(from, &event), 0);
    assert_int_equal(event->event, USER);
    assert_ptr_equal(event->id, id);
    assert_int_equal(event->status, status);
    assert_memory_equal(&event->param, &argument, sizeof(argument));
    assert_int_equal(rdma_ack_cm_event(event), 0);
}

static void written_events_arrive_in_order(void **state)
{
    for (int i = 0; i < 3; i++)
        assert_int_equal(rdma_write_cm_event(id, USER, i, UINT64_MAX - i), 0);
    for (int i = 0; i < 3; i++)
        expect_user_event(channel, i, UINT64_MAX - i);
    assert_int_equal(rdma_write_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0), -1);
    assert_int_equal(errno, EINVAL);
}

static void written_events_move_and_end_with_their_id(void **state)
{
    struct rdma_event_channel *former = channel;
    struct rdma_cm_id *other;

    channel = rdma_create_event_channel();
    assert_int_equal(rdma_create_id(channel, &other, NULL, RDMA_PS_TCP), 0);
    assert_int_equal(rdma_write_cm_event(other, USER, 1, 1), 0);
    assert_int_equal(rdma_write_cm_event(id, USER, 2, 2), 0);
    assert_int_equal(rdma_destroy_id(other), 0);
    assert_int_equal(rdma_migrate_id(id, channel), 0);
    rdma_destroy_event_channel(former);
    expect_user_event(channel, 2, 2);
}

static void expect_answer(struct rdma_cm_id *asker)
{
    struct rdma_addrinfo *answer;

    assert_int_equal(rdma_query_addrinfo(asker, &answer), 0);
    assert_int_equal(((struct sockaddr_in *)answer->ai_dst_addr)->sin_port, htons(7471));
    rdma_freeaddrinfo(answer);
    assert_int_equal(rdma_query_addrinfo(asker, &answer), -1);
    assert_int_equal(errno, ENOENT);
}

static void an_address_is_resolved_by_an_event(void **state)
{
    struct rdma_cm_id *synchronous;

    assert_int_equal(rdma_resolve_addrinfo(id, "127.0.0.1", "7471", NULL), 0);
    assert_int_equal(rdma_resolve_addrinfo(id, "127.0.0.1", "1", NULL), -1);
    assert_int_equal(errno, EBUSY);
    expect_event(channel, ADDRINFO_RESOLVED);
    expect_answer(id);

    assert_int_equal(rdma_create_id(NULL, &synchronous, NULL, RDMA_PS_TCP), 0);
    assert_int_equal(rdma_resolve_addrinfo(synchronous, "127.0.0.1", "7471", NULL), 0);
    assert_string_equal(rdma_event_str(synchronous->event->event),
                        "RDMA_CM_EVENT_ADDRINFO_RESOLVED");
    expect_answer(synchronous);
    assert_int_equal(rdma_destroy_id(synchronous), 0);
}

static void repoll_watches_ordinary_descriptors(void **state)
{
    struct epoll_event wanted = {EPOLLIN, {.u64 = 7}}, got;
    int set = repoll_create(EPOLL_CLOEXEC);

    assert_int_equal(repoll_ctl(set, EPOLL_CTL_ADD, channel->fd, &wanted), 0);
    assert_int_equal(repoll_wait(set, &got, 1, 0), 0);
    assert_int_equal(rdma_write_cm_event(id, USER, 0, 0), 0);
    assert_int_equal(repoll_wait(set, &got, 1, DEADLINE_MS), 1);
    assert_int_equal(got.data.u64, 7);
    assert_int_equal(rclose(set), 0);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(written_events_arrive_in_order),
        CASE(written_events_move_and_end_with_their_id),
        CASE(an_address_is_resolved_by_an_event),
        CASE(repoll_watches_ordinary_descriptors),
    };

    return cmocka_run_group_tests(cases, NULL, NULL);
}
