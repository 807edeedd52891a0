/*
 * Connecting QPs as a tenant that is held to traffic class 8 and to P_Key 0x8001. soft0 has a
 * single P_Key, so the linker puts a table of several, and the daemon's refusal, in the library's
 * way.
 */
#include "tests/library/fixture.h"

static const uint16_t pkeys[] = {0xffff, 0x8000, 0x8002, 0x8001, 0x8003};
static uint16_t allowed_pkey, chosen_pkey;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
__typeof__(verbsd_query_port) __real_verbsd_query_port, __wrap_verbsd_query_port;
__typeof__(verbsd_query_pkey) __wrap_verbsd_query_pkey;
__typeof__(verbsd_modify_qp) __real_verbsd_modify_qp, __wrap_verbsd_modify_qp;

int __wrap_verbsd_query_port(struct verbsd *connection, verbsd_context context, uint8_t port,
                             struct ibv_port_attr *attr, size_t attr_size)
{
    int error = __real_verbsd_query_port(connection, context, port, attr, attr_size);

    attr->pkey_tbl_len = ARRAY_SIZE(pkeys);
    attr->flags |= IBV_QPF_GRH_REQUIRED;
    return error;
}

int __wrap_verbsd_query_pkey(struct verbsd *connection, verbsd_context context, uint8_t port,
                             uint32_t index, __be16 *pkey)
{
    *pkey = htobe16(pkeys[index]);
    return 0;
}

int __wrap_verbsd_modify_qp(struct verbsd *connection, verbsd_qp qp, const struct ibv_qp_attr *attr,
                            unsigned mask)
{
    struct ibv_qp_attr passed = *attr;

    if (mask & IBV_QP_PKEY_INDEX) {
        chosen_pkey = pkeys[attr->pkey_index];
        if (chosen_pkey != allowed_pkey)
            return -EACCES;
        passed.pkey_index = 0;
    }
    return __real_verbsd_modify_qp(connection, qp, &passed, mask);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void the_tenants_pkey_and_traffic_class_are_found(void **state)
{
    struct client *client = *state;
    struct ibv_qp_attr attr;
    struct loop loop = {0};

    allowed_pkey = 0x8001;
    expect_ok(loop_open(client, 1, &loop));
    assert_int_equal(chosen_pkey, 0x8001);
    expect_ok(verbsd_query_qp(client->verbsd, loop.qp, &attr));
    assert_int_equal(attr.ah_attr.grh.traffic_class, 8);
    expect_ok(post_write(client, loop.qp, 1));
    expect_ok(verbsd_wait_cq(client->verbsd, loop.cq, DEADLINE_MS, NULL));
}

static void a_port_without_the_tenants_pkey_is_named(void **state)
{
    allowed_pkey = 0x8009;
    expect_error(loop_open(*state, 1, &(struct loop){0}), EACCES, "port 1 has no P_Key");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        client_test(the_tenants_pkey_and_traffic_class_are_found),
        client_test(a_port_without_the_tenants_pkey_is_named),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
