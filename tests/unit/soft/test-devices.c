/* Two software devices at once, and their table of operations. */
#include "tests/unit/soft/rig.h"

#include "daemon/device/cm.h"
#include "tests/unit/slots.h"

#include <arpa/inet.h>

#define PORT 7471

static struct device *devices[2];

static int setup(void **state)
{
    rig_setup(state);
    devices[0] = device;
    devices[1] = soft_device_new(1);
    assert_non_null(devices[1]);
    return 0;
}

static int teardown(void **state)
{
    device = devices[0];
    rig_teardown(state);
    ops->release(devices[1]);
    return 0;
}

#define TWO_DEVICE_TEST(function) cmocka_unit_test_setup_teardown(function, setup, teardown)

static struct end *new_end_on(unsigned index, struct share *owner)
{
    device = devices[index];
    return new_end(owner, IBV_QPT_RC);
}

static void every_required_slot_is_filled(void **state)
{
    assert_slots_are_filled(device);
}

static void each_has_its_own_name_guid_and_gids(void **state)
{
    struct ibv_gid_entry gid;
    struct ibv_device_attr_ex attr;

    assert_string_equal(devices[0]->name, "soft0");
    assert_string_equal(devices[1]->name, "soft1");
    assert_int_not_equal(devices[0]->guid, devices[1]->guid);
    for (unsigned i = 0; i < 2; i++) {
        struct device_context *context = new_end_on(i, ALICE)->context;

        assert_ok(ops->query_device(context, &attr, &error));
        assert_int_equal(attr.orig_attr.node_guid, devices[i]->guid);
        assert_ok(ops->query_gid(context, 1, 0, &gid, &error));
        assert_int_equal(gid.gid.global.interface_id, devices[i]->guid);
        assert_refused(ops->query_gid(context, 2, 0, &gid, &error), EINVAL, devices[i]->name);
    }
}

static void equal_qp_numbers_and_keys_stay_on_their_device(void **state)
{
    struct end *a[2], *b[2];

    for (unsigned i = 0; i < 2; i++) {
        a[i] = new_end_on(i, ALICE);
        b[i] = new_end_on(i, BOB);
        connect_ends(a[i], b[i]);
        a[i]->buffer[0] = 10 + i;
        post_simple(a[i], b[i], IBV_WR_RDMA_WRITE, 1);
    }
    assert_int_equal(b[0]->qp->qp_num, b[1]->qp->qp_num);
    assert_int_equal(b[0]->mr->rkey, b[1]->mr->rkey);
    for (unsigned i = 0; i < 2; i++) {
        expect(a[i], IBV_WC_SUCCESS);
        assert_int_equal(b[i]->buffer[0], 10 + i);
    }

    struct request request = make_request(a[0], b[0], IBV_WR_RDMA_WRITE, 1);

    assert_ok(ops->dereg_mr(b[0]->mr, &error));
    post(a[0], request);
    expect(a[0], IBV_WC_REM_ACCESS_ERR);
    close_end(b[0]);
    post_simple(a[1], b[1], IBV_WR_RDMA_WRITE, 1);
    expect(a[1], IBV_WC_SUCCESS);
}

static void a_second_device_gets_its_owner_no_larger_share(void **state)
{
    struct end *ends[] = {new_end_on(0, ALICE), new_end_on(1, ALICE), new_end_on(1, BOB)};
    unsigned turns_until_done[ARRAY_SIZE(ends)] = {0};

    for (size_t i = 0; i < ARRAY_SIZE(ends); i++) {
        bring_up(ends[i], ends[i], IBV_QPS_RTS);
        post_simple(ends[i], ends[i], IBV_WR_RDMA_WRITE, 4 * SCHEDULER_TURN_COST);
    }
    for (bool goes_on = true; goes_on; goes_on = step()) {
        for (size_t i = 0; i < ARRAY_SIZE(ends); i++)
            turns_until_done[i] += unpolled(ends[i]) == 0;
    }
    assert_int_equal(turns_until_done[2], 8);
    assert_int_equal(turns_until_done[0], 11);
    assert_int_equal(turns_until_done[1], 12);
}

static void on_cm_event(struct cm_socket *socket, const struct cm_event *event)
{
    *(struct cm_event *)socket->user = *event;
}

static const char *on_cm_request(struct cm_socket *listener, struct cm_socket *socket,
                                 const struct cm_param *param)
{
    return listener->device->name;
}

static struct cm_event last_event;

static struct cm_socket *open_socket(unsigned index)
{
    static const struct cm_callbacks callbacks = {on_cm_event, on_cm_request};
    const struct cm_ops *cm = devices[index]->cm;
    struct cm_socket model = {cm, &callbacks, devices[index], &last_event, RDMA_PS_TCP}, *socket;

    assert_ok(cm->open(&model, NULL, &socket, &error));
    return socket;
}

static union cm_address loopback(uint16_t port)
{
    return (union cm_address){.v4 = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}}};
}

/* A listener refuses with the name of its device. */
static const char *reason_for_rejection(unsigned index)
{
    union cm_address source = loopback(0), destination = loopback(PORT);
    struct cm_socket *socket = open_socket(index);

    assert_ok(socket->ops->bind(socket, &source, &error));
    assert_ok(socket->ops->resolve_addr(socket, &destination, 0, &error));
    assert_ok(socket->ops->resolve_route(socket, 0, &error));
    assert_ok(socket->ops->connect(socket, &(struct cm_param){0}, &error));
    assert_int_equal(last_event.type, RDMA_CM_EVENT_REJECTED);
    socket->ops->close(socket);
    return last_event.reason;
}

static void each_has_its_own_rdma_cm_ports(void **state)
{
    struct cm_socket *first = open_socket(0), *rival = open_socket(0), *second = open_socket(1);
    const struct cm_ops *cm = first->ops;
    union cm_address address = loopback(PORT);

    assert_ok(cm->bind(first, &address, &error));
    assert_ok(cm->listen(first, 1, &error));
    assert_refused(cm->bind(rival, &address, &error), EADDRINUSE, "in use on soft0");
    assert_says(reason_for_rejection(1), "nobody listens on that port of soft1");
    assert_ok(cm->bind(second, &address, &error));
    assert_ok(cm->listen(second, 1, &error));
    assert_string_equal(reason_for_rejection(0), "soft0");
    assert_string_equal(reason_for_rejection(1), "soft1");
    cm->close(first);
    cm->close(rival);
    cm->close(second);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(every_required_slot_is_filled),
        TWO_DEVICE_TEST(each_has_its_own_name_guid_and_gids),
        TWO_DEVICE_TEST(equal_qp_numbers_and_keys_stay_on_their_device),
        TWO_DEVICE_TEST(a_second_device_gets_its_owner_no_larger_share),
        TWO_DEVICE_TEST(each_has_its_own_rdma_cm_ports),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
