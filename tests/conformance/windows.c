/*
 * Memory windows, which `far` binds and `near` goes through. No case may send an invalidation for a
 * type 2 window that is not bound: that crashes the kernel under rxe in Linux 6.1.
 */
#include "tests/conformance/suite.h"

enum {
    START = 1001,
    LENGTH = 103
};

/* On new QPs, since every refusal ends a connection. */
static verbsd_mw open_window(enum ibv_mw_type type, unsigned access)
{
    verbsd_mw mw = create_window(far, type);

    connect_new(IBV_QPT_RC);
    SUCCEEDS(far, bind_window(type, &mw, START, LENGTH, access));
    return mw;
}

static void write_through(uint32_t rkey, size_t offset, uint32_t length, enum ibv_wc_status status)
{
    static size_t source; /* moves on, so that each write changes its target */

    source = (source + 7) % PAGE;
    COMPLETES(near, post(near, source, length, WR(RDMA_WRITE, KEYED(far, offset, rkey))), status);
    if (status == IBV_WC_SUCCESS)
        COPIED(far, offset, near, source, length);
}

static void read_through(uint32_t rkey, size_t offset, uint32_t length, enum ibv_wc_status status)
{
    COMPLETES(near, post(near, 2 * PAGE, length, WR(RDMA_READ, KEYED(far, offset, rkey))), status);
    if (status == IBV_WC_SUCCESS)
        COPIED(near, 2 * PAGE, far, offset, length);
}

CASE(a_window_opens_a_closed_region)
{
    far->mr = register_range(far, 0, MEMORY_SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        verbsd_mw mw = open_window(type, REMOTE_ACCESS);

        read_through(mw.rkey, START, LENGTH, IBV_WC_SUCCESS);
        write_through(mw.rkey, START, LENGTH, IBV_WC_SUCCESS);
        write_through(mw.rkey, START + LENGTH - 1, 1, IBV_WC_SUCCESS);
        store(far, 1008, &(uint64_t){1}, 8);
        SUCCEEDS(near, post(near, PAGE, 8,
                            WR(ATOMIC_FETCH_AND_ADD, KEYED(far, 1008, mw.rkey), .compare_add = 2)));
        HOLDS(near, PAGE, &(uint64_t){1}, 8);
        HOLDS(far, 1008, &(uint64_t){3}, 8);
        write_through(far->mr.rkey, START, 1, IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(bounds_hold_to_the_byte)
{
    const enum ibv_wc_status status = on_this_device(WINDOW_BOUNDS);

    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        write_through(open_window(type, REMOTE_ACCESS).rkey, START - 1, 2, status);
        write_through(open_window(type, REMOTE_ACCESS).rkey, START + 1, LENGTH, status);
        read_through(open_window(type, REMOTE_ACCESS).rkey, START + LENGTH, 1, status);
    }
}

CASE(rights_are_the_windows_own)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        verbsd_mw mw = open_window(type, IBV_ACCESS_REMOTE_READ);

        read_through(mw.rkey, START, 8, IBV_WC_SUCCESS);
        write_through(mw.rkey, START, 8, IBV_WC_REM_ACCESS_ERR);
        read_through(open_window(type, IBV_ACCESS_REMOTE_WRITE).rkey, START, 8,
                     IBV_WC_REM_ACCESS_ERR);
        mw = open_window(type, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
        COMPLETES(near, post(near, 0, 8, WR(ATOMIC_CMP_AND_SWP, KEYED(far, 1008, mw.rkey))),
                  IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(an_unbound_or_destroyed_window_admits_nothing)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        verbsd_mw mw = open_window(type, REMOTE_ACCESS);

        GIVES(1, destroy(far, mw.id));
        write_through(mw.rkey, START, 1, IBV_WC_REM_ACCESS_ERR);
        connect_new(IBV_QPT_RC);
        write_through(create_window(far, type).rkey, START, 1, IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(type_1_rebinds_under_a_new_key)
{
    verbsd_mw mw = open_window(IBV_MW_TYPE_1, REMOTE_ACCESS);
    uint32_t old_key = mw.rkey;

    SUCCEEDS(far, bind_window(IBV_MW_TYPE_1, &mw, START + 8, PAGE, REMOTE_ACCESS));
    write_through(mw.rkey, START + 8, PAGE, IBV_WC_SUCCESS);
    write_through(old_key, START + 8, 1, IBV_WC_REM_ACCESS_ERR);
}

CASE(type_1_unbinds_and_frees_its_region)
{
    verbsd_mw mw = open_window(IBV_MW_TYPE_1, REMOTE_ACCESS);

    GIVES(-EBUSY, verbsd_destroy(far->connection, far->mr.id, VERBSD_NO_CASCADE, NULL));
    SUCCEEDS(far, bind_window(IBV_MW_TYPE_1, &mw, 0, 0, 0));
    write_through(mw.rkey, START, 1, IBV_WC_REM_ACCESS_ERR);
    GIVES(1, destroy(far, far->mr.id));
}

CASE(only_type_1_serves_other_qps)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        verbsd_mw mw = open_window(type, REMOTE_ACCESS);

        connect_new(IBV_QPT_RC);
        write_through(mw.rkey, START, 1,
                      type == IBV_MW_TYPE_1 ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(type_2_is_invalidated_locally_and_bound_again)
{
    verbsd_mw mw = open_window(IBV_MW_TYPE_2, REMOTE_ACCESS);
    uint64_t invalidate, bind;

    /* Posted together, so the bind is built before the window is free. */
    invalidate = post(far, 0, 0, WR(LOCAL_INV, .invalidate_rkey = mw.rkey));
    bind = bind_window(IBV_MW_TYPE_2, &mw, 0, 8, REMOTE_ACCESS);
    SUCCEEDS(far, invalidate);
    SUCCEEDS(far, bind);
    write_through(mw.rkey, 0, 8, IBV_WC_SUCCESS);
    SUCCEEDS(far, post(far, 0, 0, WR(LOCAL_INV, .invalidate_rkey = mw.rkey)));
    write_through(mw.rkey, 0, 8, IBV_WC_REM_ACCESS_ERR);
    GIVES(1, destroy(far, far->mr.id));
}

CASE(type_2_is_invalidated_by_a_send)
{
    verbsd_mw mw = open_window(IBV_MW_TYPE_2, REMOTE_ACCESS);
    uint64_t wr_id = receive(far, 0, 8);
    struct ibv_wc wc;

    SUCCEEDS(near, post(near, 0, 8, WR(SEND_WITH_INV, .invalidate_rkey = mw.rkey)));
    wc = RECEIVES(far, wr_id, 8);
    COPIED(far, 0, near, 0, 8);
    assert_int_equal(wc.wc_flags & ~IBV_WC_GRH, IBV_WC_WITH_INV);
    assert_int_equal(wc.invalidated_rkey, mw.rkey);
    write_through(mw.rkey, START, 1, IBV_WC_REM_ACCESS_ERR);
    GIVES(1, destroy(far, far->mr.id));
}

CASE(type_1_cannot_be_invalidated)
{
    verbsd_mw mw = open_window(IBV_MW_TYPE_1, REMOTE_ACCESS);
    uint64_t wr_id = receive(far, 0, 0);

    COMPLETES(near, post(near, 0, 0, WR(SEND_WITH_INV, .invalidate_rkey = mw.rkey)),
              on_this_device(BAD_INVALIDATION_SENT));
    COMPLETES(far, wr_id, on_this_device(BAD_INVALIDATION_RECEIVED));
    connect_new(IBV_QPT_RC);
    COMPLETES(far, post(far, 0, 0, WR(LOCAL_INV, .invalidate_rkey = mw.rkey)), IBV_WC_MW_BIND_ERR);
    connect_new(IBV_QPT_RC);
    write_through(mw.rkey, START, 1, IBV_WC_SUCCESS);
}

CASE(type_2_must_be_free_to_be_bound)
{
    verbsd_mw mw = open_window(IBV_MW_TYPE_2, REMOTE_ACCESS);

    COMPLETES(far, bind_window(IBV_MW_TYPE_2, &mw, 0, 8, REMOTE_ACCESS), IBV_WC_MW_BIND_ERR);
    await_state(far, IBV_QPS_ERR);
}

CASE(type_2_may_count_from_zero)
{
    verbsd_mw mw = open_window(IBV_MW_TYPE_2, REMOTE_ACCESS | IBV_ACCESS_ZERO_BASED);

    SUCCEEDS(near, post(near, 0, 8, WR(RDMA_WRITE, .remote_addr = 3, .rkey = mw.rkey)));
    COPIED(far, START + 3, near, 0, 8);
}

static void refuse_bind(enum ibv_mw_type type, unsigned region_access, size_t offset, size_t length)
{
    verbsd_mw mw = create_window(far, type);

    connect_new(IBV_QPT_RC);
    far->mr = register_range(far, START, LENGTH, region_access);
    COMPLETES(far, bind_window(type, &mw, offset, length, REMOTE_ACCESS), IBV_WC_MW_BIND_ERR);
    /* The window took no hold on the region. */
    GIVES(1, destroy(far, far->mr.id));
}

CASE(a_bind_needs_the_regions_rights_and_range)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        refuse_bind(type, IBV_ACCESS_LOCAL_WRITE, START, LENGTH);
        refuse_bind(type, IBV_ACCESS_MW_BIND, START, LENGTH);
        refuse_bind(type, ALL_ACCESS, START - 1, LENGTH);
        refuse_bind(type, ALL_ACCESS, START, LENGTH + 1);
    }
}

CASE(a_failed_rebind_leaves_the_old_binding)
{
    verbsd_mw mw = open_window(IBV_MW_TYPE_1, REMOTE_ACCESS), attempt = mw;

    COMPLETES(far, bind_window(IBV_MW_TYPE_1, &attempt, 1, MEMORY_SIZE, REMOTE_ACCESS),
              IBV_WC_MW_BIND_ERR);
    connect_new(IBV_QPT_RC);
    write_through(mw.rkey, START, LENGTH, IBV_WC_SUCCESS);
    SUCCEEDS(far, bind_window(IBV_MW_TYPE_1, &mw, 0, 8, REMOTE_ACCESS));
    write_through(mw.rkey, 0, 8, IBV_WC_SUCCESS);
}

CASE(a_cascade_goes_through_a_bound_window)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        struct verbsd_destroyed gone;
        verbsd_mw mw;

        far->mr = register_range(far, 0, MEMORY_SIZE, ALL_ACCESS);
        mw = open_window(type, REMOTE_ACCESS);
        GIVES(2, verbsd_destroy(far->connection, far->mr.id, 0, &gone));
        assert_int_equal(gone.count[VERBSD_KIND_MW], 1);
        write_through(mw.rkey, START, 1, IBV_WC_REM_ACCESS_ERR);
    }
}

CASE(a_cascade_goes_through_an_unsignaled_bind)
{
    struct verbsd_mw_bind bind = {.mw = create_window(far, IBV_MW_TYPE_1),
                                  .mr = far->mr,
                                  .addr = address_of(far, 0),
                                  .length = 8,
                                  .access = REMOTE_ACCESS};

    connect_new(IBV_QPT_RC);
    OK(verbsd_bind_mw(far->connection, far->qp, &bind, 1, 0));
    let_device_work();
    write_through(bind.mw.rkey, 0, 8, IBV_WC_SUCCESS);
    GIVES(2, destroy(far, far->mr.id));
    NO_COMPLETION(far);
}

CASE(a_qp_can_go_while_a_window_is_bound_through_it)
{
    for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
        open_window(type, REMOTE_ACCESS);
        assert_true(destroy(far, far->qp.id) >= 1);
        GIVES(-ESTALE, set_state(far, IBV_QPS_ERR));
    }
}
