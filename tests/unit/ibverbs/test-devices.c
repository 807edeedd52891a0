/* Finding and opening devices, their events, and their removal. */
#include "tests/unit/ibverbs/rig.h"

#include <fcntl.h>
#include <stdlib.h>

static void prepare_overrides_unsafe_settings(void **state)
{
    setenv("MLX5_SCATTER_TO_CQE", "1", 1);
    setenv("MLX5_SINGLE_THREADED", "1", 1);
    setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1", 1);
    ibverbs_prepare();
    assert_string_equal(getenv("MLX5_SCATTER_TO_CQE"), "0");
    assert_null(getenv("MLX5_SINGLE_THREADED"));
    assert_null(getenv("RDMAV_ALLOW_DISASSOC_DESTROY"));
}

static void host_without_rdma_has_no_devices(void **state)
{
    struct device **devices;

    verbs.device_count = 0;
    assert_int_equal(ibverbs_scan(&devices, &rig.error), 0);
    rig_fail_next("get_device_list", -1, ENOSYS);
    assert_int_equal(ibverbs_scan(&devices, &rig.error), 0);
    assert_null(devices);
    rig_fail_next("get_device_list", -1, EPERM);
    assert_refused(ibverbs_scan(&devices, &rig.error), EPERM, "cannot list");
}

static void list_lasts_as_long_as_its_devices(void **state)
{
    struct device **devices;

    verbs.device_count = 2;
    assert_int_equal(ibverbs_scan(&devices, &rig.error), 2);
    assert_string_equal(devices[1]->name, "nic0");
    assert_int_equal(devices[1]->guid, 0x1122334455667788);
    assert_int_equal(devices[1]->kernel_index, 7);
    devices[0]->ops->release(devices[0]);
    assert_calls("get_device_list ");
    devices[1]->ops->release(devices[1]);
    assert_calls("free_device_list ");
    free(devices);
}

static void only_reviewed_drivers_open(void **state)
{
    static const struct {
        const char *kernel_name, *name, *refusal;
        enum ibv_transport_type transport;
    } cases[] = {
        {"rxe", "rxe", NULL, IBV_TRANSPORT_IB},
        {"mlx4_core", "mlx4", NULL, IBV_TRANSPORT_IB},
        {"mlx5_core.sf", "mlx5", NULL, IBV_TRANSPORT_IB},
        {NULL, "siw", "ignores the address", IBV_TRANSPORT_IWARP},
        {"mlx5_core", "mlx5_core", "known to be safe", IBV_TRANSPORT_IWARP},
        {"hns3", "hns", "daemon's memory", IBV_TRANSPORT_IB},
        {"ice", "irdma", NULL, IBV_TRANSPORT_IB},
        {"ice", "ice", "known to be safe", IBV_TRANSPORT_IWARP},
        {"bnxt_en", "bnxt_re", "null pointer", IBV_TRANSPORT_IB},
        {"qede", "qedr", "destroyed QP", IBV_TRANSPORT_IB},
        {"ionic", "ionic", "known to be safe", IBV_TRANSPORT_IB},
        {NULL, "unknown", "known to be safe", IBV_TRANSPORT_IB},
    };

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        verbs.device.transport_type = cases[i].transport;
        rig_scan(cases[i].kernel_name);
        assert_string_equal(rig.device->driver, cases[i].name);
        if (cases[i].refusal)
            assert_refused(rig_open(), EOPNOTSUPP, cases[i].refusal);
        else
            assert_null(rig.device->unsupported);
    }
    assert_null(strstr(verbs.calls, "open_device"));
}

static void failed_open_leaves_nothing(void **state)
{
    static const char *const steps[] = {"open_device", "query_device_ex", "create_comp_channel",
                                        "alloc_pd", "reg_mr_iova2"};

    rig_scan("mlx5_core");
    for (size_t i = 0; i < ARRAY_SIZE(steps); i++) {
        rig_fail_next(steps[i], EACCES, EACCES);
        assert_refused(rig_open(), EACCES, i == 0 ? "/dev/infiniband/uverbs3" : "not permitted");
        assert_int_equal(verbs.live_objects, 1); /* the list */
    }
}

static void capabilities_are_masked(void **state)
{
    const unsigned offered = IBV_DEVICE_XRC | IBV_DEVICE_MEM_WINDOW;
    struct ibv_device_attr_ex attr;

    memset(&verbs.attributes, 0x7f, sizeof(verbs.attributes));
    verbs.attributes.orig_attr.device_cap_flags =
        offered | IBV_DEVICE_UD_IP_CSUM | IBV_DEVICE_RAW_IP_CSUM | IBV_DEVICE_SRQ_RESIZE;
    rig_scan("mlx5_core");
    assert_ok(rig_open());
    assert_ok(rig.ops->query_device(rig.context, &attr, &rig.error));
    assert_int_equal(attr.orig_attr.device_cap_flags, offered);
    assert_int_equal(attr.device_cap_flags_ex, offered);
    assert_int_equal(attr.odp_caps.general_caps | attr.xrc_odp_caps, 0);
    assert_int_equal(attr.tso_caps.max_tso | attr.raw_packet_caps | attr.max_dm_size, 0);
    assert_int_equal(attr.orig_attr.max_qp, verbs.attributes.orig_attr.max_qp);
    assert_int_equal(attr.hca_core_clock, verbs.attributes.hca_core_clock);
}

static void events_are_acknowledged_and_passed_on(void **state)
{
    assert_int_equal(rig.context->event_fd_count, 2);
    assert_true(fcntl(rig.context->event_fds[0], F_GETFL) & O_NONBLOCK);
    assert_true(fcntl(rig.context->event_fds[1], F_GETFL) & O_NONBLOCK);

    verbs.notified_cq = verbs.cq;
    verbs.qp_state = IBV_QPS_ERR;
    verbs.events[verbs.event_count++] =
        (struct ibv_async_event){.event_type = IBV_EVENT_QP_ACCESS_ERR, .element.qp = verbs.qp};
    assert_ok(rig.ops->read_events(rig.context));
    assert_int_equal(rig.cq_events, 1);
    assert_int_equal(rig.qp_failures, 1);
    assert_ptr_equal(rig.event.user, &rig.qp);

    verbs.events[verbs.event_count++] =
        (struct ibv_async_event){.event_type = IBV_EVENT_PORT_ERR, .element.port_num = 1};
    assert_ok(rig.ops->read_events(rig.context));
    assert_null(rig.event.user);
    assert_int_equal(rig.event.port, 1);
}

static void expect_one_fatal_event(void)
{
    assert_int_equal(rig.ops->read_events(rig.context), -EIO);
    assert_int_equal(rig.ops->read_events(rig.context), -EIO);
    assert_int_equal(rig.async_events, 1);
    assert_int_equal(rig.event.type, IBV_EVENT_DEVICE_FATAL);
}

static void fatal_event_ends_the_context(void **state)
{
    verbs.events[verbs.event_count++].event_type = IBV_EVENT_DEVICE_FATAL;
    expect_one_fatal_event();
}

static void closed_event_queue_is_a_fatal_event(void **state)
{
    verbs.no_event_errno = EIO;
    expect_one_fatal_event();
}

static void destroys_succeed_once_the_device_is_gone(void **state)
{
    rig_fail_next("destroy_qp", EIO, 0);
    assert_ok(rig.ops->destroy_qp(rig.qp, &rig.error));
    rig_fail_next("destroy_cq", EIO, 0);
    assert_ok(rig.ops->destroy_cq(rig.cq, &rig.error));
    /* The kernel has not yet withdrawn this event. */
    verbs.notified_cq = verbs.cq;
    expect_one_fatal_event();
    assert_int_equal(rig.cq_events, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        BARE_TEST(prepare_overrides_unsafe_settings),
        BARE_TEST(host_without_rdma_has_no_devices),
        BARE_TEST(list_lasts_as_long_as_its_devices),
        BARE_TEST(only_reviewed_drivers_open),
        BARE_TEST(failed_open_leaves_nothing),
        BARE_TEST(capabilities_are_masked),
        MLX5_TEST(events_are_acknowledged_and_passed_on),
        MLX5_TEST(fatal_event_ends_the_context),
        MLX5_TEST(closed_event_queue_is_a_fatal_event),
        MLX5_TEST(destroys_succeed_once_the_device_is_gone),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
