/* Each wait of a RoCE device's connection manager ends, at its time and with its reason. */
#include "tests/cm/roce_rig.h"

#define PEER_ID 5
#define SENT (roce->counters[LINK_SENT_PACKETS])

static struct cm_socket *subject;
static struct cm_event heard;
static uint64_t heard_ns;

static void on_event(struct cm_socket *socket, const struct cm_event *event)
{
    heard = *event;
    heard_ns = now_ns;
}

static const char *on_request(struct cm_socket *listener, struct cm_socket *socket,
                              const struct cm_param *param)
{
    subject = socket;
    return NULL;
}

static const struct cm_callbacks callbacks = {on_event, on_request};

static void arrive(enum cm_message_type type)
{
    uint8_t bytes[CM_MAD_BYTES];
    struct cm_message message = {.type = type,
                                 .local_id = PEER_ID,
                                 .remote_id = latest_sent.local_id,
                                 .service_id = cm_service_id(RDMA_PS_TCP, PORT),
                                 .service_timeout = 24,
                                 .mtu = IBV_MTU_1024,
                                 .source = cm_address_of(&hosts[1], AF_INET),
                                 .destination = cm_address_of(&hosts[0], AF_INET)};

    cm_put_message(&message, bytes);
    roce_cm_receive(roce, &hosts[1],
                    &(struct roce_packet){.payload = bytes, .length = sizeof(bytes)});
}

static void take_request(void)
{
    struct cm_socket *listener = open_socket(&callbacks, NULL, RDMA_PS_TCP, true);

    arrive(CM_REQ);
    device->cm->close(listener);
}

/* Runs every timer out, which takes the time-wait too. */
static void expect_timeout(enum rdma_cm_event_type type, unsigned seconds, const char *words)
{
    uint64_t start_ns = now_ns;

    for (step(); deadline_ns != UINT64_MAX; step())
        now_ns = deadline_ns;
    assert_int_equal(heard.type, type);
    assert_int_equal(heard.status, -ETIMEDOUT);
    assert_says(heard.reason, words);
    assert_int_equal((heard_ns - start_ns) / NS_PER_S, seconds);
    assert_int_equal(now_ns - heard_ns, 10 * NS_PER_S);
    device->cm->close(subject);
}

static void an_unanswered_req(void **state)
{
    subject = open_socket(&callbacks, NULL, RDMA_PS_TCP, false);
    expect_timeout(RDMA_CM_EVENT_UNREACHABLE, 15, "nobody answers");
    assert_int_equal(SENT, 18 + 1);
    assert_int_equal(latest_sent.type, CM_REJ);
}

static void an_unanswered_sidr_req(void **state)
{
    subject = open_socket(&callbacks, NULL, RDMA_PS_UDP, false);
    expect_timeout(RDMA_CM_EVENT_UNREACHABLE, 15, "nobody answers");
    assert_int_equal(latest_sent.type, CM_SIDR_REQ);
}

static void an_mra_gives_the_peer_its_service_timeout(void **state)
{
    subject = open_socket(&callbacks, NULL, RDMA_PS_TCP, false);
    arrive(CM_MRA);
    expect_timeout(RDMA_CM_EVENT_UNREACHABLE, 15 + 68, "its program did not answer");
}

static void an_unanswered_rep(void **state)
{
    take_request();
    assert_ok(device->cm->accept(subject, &(struct cm_param){0}, &error));
    expect_timeout(RDMA_CM_EVENT_UNREACHABLE, 15, "stopped answering");
    assert_int_equal(latest_sent.status, CM_REJECTED_TIMEOUT);
}

static void a_request_that_the_program_leaves(void **state)
{
    take_request();
    expect_timeout(RDMA_CM_EVENT_UNREACHABLE, 600, "this end");
    assert_int_equal(SENT, 1);
}

static void an_unanswered_dreq(void **state)
{
    subject = open_socket(&callbacks, NULL, RDMA_PS_TCP, false);
    arrive(CM_REP);
    assert_ok(device->cm->establish(subject, &error));
    assert_ok(device->cm->disconnect(subject, &error));
    expect_timeout(RDMA_CM_EVENT_DISCONNECTED, 15, "stopped answering");
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, rig_setup, roce_rig_teardown)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(an_unanswered_req),
        TEST(an_unanswered_sidr_req),
        TEST(an_mra_gives_the_peer_its_service_timeout),
        TEST(an_unanswered_rep),
        TEST(a_request_that_the_program_leaves),
        TEST(an_unanswered_dreq),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
