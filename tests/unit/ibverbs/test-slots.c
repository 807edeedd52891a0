/* The backend's table of operations. */
#include "tests/unit/ibverbs/rig.h"
#include "tests/unit/slots.h"

static void every_required_slot_is_filled(void **state)
{
    assert_slots_are_filled(rig.device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {MLX5_TEST(every_required_slot_is_filled)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
