/* Cases against scripted_daemon.py, which has faults that soft0 cannot have. */
#include "tests/library/fixture.h"

#include <fcntl.h>

static struct verbsd *verbsd;
static struct ibv_wc completion;

static void a_removed_device_is_cleaned_up_after_its_slots_are_reused(void **state)
{
    struct verbsd_async_event event = {0};
    verbsd_context gone, other;
    verbsd_cq gone_cq, cq;

    expect_ok(verbsd_open_device(verbsd, "any", &gone));
    expect_ok(verbsd_create_cq(verbsd, gone, 65536, NULL, &gone_cq));
    expect_error(verbsd_open_device(verbsd, "unplug", &other), ENODEV, "");
    expect_error(verbsd_poll_cq(verbsd, gone_cq, 1, &completion), ENODEV, "device");

    expect_ok(verbsd_open_device(verbsd, "any", &other));
    expect_ok(verbsd_create_cq(verbsd, other, 1, NULL, &cq));
    expect_error(verbsd_poll_cq(verbsd, gone_cq, 1, &completion), ENODEV, "device");
    expect_ok(verbsd_get_async_event(verbsd, gone, 0, &event));
    assert_int_equal(event.type, IBV_EVENT_DEVICE_FATAL);
    expect_error(verbsd_get_async_event(verbsd, gone, 0, &event), ENODEV, "device");

    assert_true(resident_ring_bytes() > BUFFER_SIZE);
    expect_ok(verbsd_destroy(verbsd, gone.id, 0, NULL));
    assert_true(resident_ring_bytes() < BUFFER_SIZE);
    assert_int_equal(fcntl(gone.async_fd, F_GETFD), -1);
    expect_error(verbsd_poll_cq(verbsd, gone_cq, 1, &completion), ESTALE, "destroyed");
    expect_ok(verbsd_poll_cq(verbsd, cq, 1, &completion));
}

static void a_cascade_that_stops_midway_frees_only_what_went(void **state)
{
    struct verbsd_destroyed destroyed;
    verbsd_context context;
    verbsd_cq stays, goes;

    expect_ok(verbsd_open_device(verbsd, "any", &context));
    expect_ok(verbsd_create_cq(verbsd, context, 1, NULL, &stays));
    expect_ok(verbsd_create_cq(verbsd, context, 65536, NULL, &goes));
    expect_error(verbsd_destroy(verbsd, context.id, 0, &destroyed), EBUSY, "refused");
    assert_int_equal(destroyed.count[VERBSD_KIND_CQ], 1);
    assert_true(resident_ring_bytes() < BUFFER_SIZE);
    expect_error(verbsd_poll_cq(verbsd, goes, 1, &completion), ESTALE, "destroyed");
    expect_ok(verbsd_poll_cq(verbsd, stays, 1, &completion));
}

static void a_reply_to_nothing_ends_the_connection(void **state)
{
    verbsd_context context;

    expect_error(verbsd_open_device(verbsd, "confuse", &context), ENOTCONN, "was not made");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_removed_device_is_cleaned_up_after_its_slots_are_reused),
        cmocka_unit_test(a_cascade_that_stops_midway_frees_only_what_went),
        cmocka_unit_test(a_reply_to_nothing_ends_the_connection),
    };
    int failures;

    require(!verbsd_connect(NULL, &verbsd));
    failures = cmocka_run_group_tests(tests, NULL, NULL);
    verbsd_disconnect(verbsd);
    return failures;
}
