/* Thread and parent domains, and what keeps an object from being destroyed. */
#include "tests/compat/cases.h"

static struct ibv_pd *alloc_parent(struct ibv_pd *pd, struct ibv_td *td)
{
    struct ibv_parent_domain_init_attr attr = {.pd = pd, .td = td};
    struct ibv_pd *parent = ibv_alloc_parent_domain(pair.context, &attr);

    assert_non_null(parent);
    return parent;
}

static struct ibv_ah *create_ah(struct ibv_pd *pd)
{
    struct ibv_qp_init_attr init;
    struct ibv_qp_attr attr;

    assert_int_equal(ibv_query_qp(pair.sender, &attr, IBV_QP_AV, &init), 0);
    return ibv_create_ah(pd, &attr.ah_attr);
}

static struct ibv_srq *create_srq(struct ibv_pd *pd)
{
    return ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1}});
}

static struct ibv_qp *create_qp(struct ibv_pd *pd)
{
    struct ibv_qp_init_attr init = {
        .send_cq = pair.cq,
        .recv_cq = pair.cq,
        .cap = {1, 1, 1, 1},
        .qp_type = IBV_QPT_RC,
    };

    return ibv_create_qp(pd, &init);
}

static struct ibv_cq *create_cq(struct ibv_pd *parent)
{
    struct ibv_cq_init_attr_ex init = {
        .cqe = 1,
        .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD,
        .parent_domain = parent,
    };

    return ibv_cq_ex_to_cq(ibv_create_cq_ex(pair.context, &init));
}

static void a_parent_domain_protects_as_its_pd(void **state)
{
    struct ibv_pd *parent = alloc_parent(pair.pd, NULL);
    char *place = pair.memory + 100;
    struct ibv_mr *mr = ibv_reg_mr(parent, place, 1, WRITABLE);

    assert_non_null(mr);
    assert_ptr_equal(mr->pd, parent);
    expect_write(mr, (uintptr_t)place, place);
    assert_int_equal(ibv_dereg_mr(mr), 0);
    assert_int_equal(ibv_dealloc_pd(parent), 0);
    expect_write(pair.mr, (uintptr_t)place, place);
}

#define EXPECT_BUSY_UNTIL(destroy, create)                                                         \
    do {                                                                                           \
        void *child = create;                                                                      \
                                                                                                   \
        assert_non_null(child);                                                                    \
        assert_int_equal(ibv_dealloc_pd(parent), EBUSY);                                           \
        assert_int_equal(destroy(child), 0);                                                       \
    } while (0)

static void domains_are_busy_while_they_are_used(void **state)
{
    struct ibv_td *td = ibv_alloc_td(pair.context, &(struct ibv_td_init_attr){0});
    struct ibv_pd *pd = ibv_alloc_pd(pair.context), *parent = alloc_parent(pd, td);

    assert_non_null(td);
    EXPECT_BUSY_UNTIL(ibv_destroy_qp, create_qp(parent));
    EXPECT_BUSY_UNTIL(ibv_destroy_srq, create_srq(parent));
    EXPECT_BUSY_UNTIL(ibv_destroy_cq, create_cq(parent));
    EXPECT_BUSY_UNTIL(ibv_dereg_mr, ibv_reg_mr(parent, pair.memory, 1, 0));
    EXPECT_BUSY_UNTIL(ibv_destroy_ah, create_ah(parent));
    EXPECT_BUSY_UNTIL(ibv_dealloc_mw, ibv_alloc_mw(parent, IBV_MW_TYPE_1));
    assert_int_equal(ibv_dealloc_pd(pd), EBUSY);
    assert_int_equal(ibv_dealloc_td(td), EBUSY);
    assert_int_equal(ibv_dealloc_pd(parent), 0);
    assert_int_equal(ibv_dealloc_td(td), 0);
    assert_int_equal(ibv_dealloc_pd(pd), 0);
}

static void bad_domains_are_refused(void **state)
{
    struct ibv_parent_domain_init_attr none = {0}, unknown = {.pd = pair.pd, .comp_mask = 1 << 9};
    struct ibv_context *other = open_test_device();

    assert_null_with(ibv_alloc_parent_domain(pair.context, &none), EINVAL);
    assert_null_with(ibv_alloc_parent_domain(pair.context, &unknown), EINVAL);
    assert_null_with(ibv_alloc_parent_domain(other, &(struct ibv_parent_domain_init_attr){pair.pd}),
                     EINVAL);
    assert_null_with(ibv_alloc_td(pair.context, &(struct ibv_td_init_attr){1}), EINVAL);
    assert_null_with(create_cq(NULL), EINVAL);
    assert_int_equal(ibv_close_device(other), 0);
}

#define EXPECT_HANDLE_CHECKED(destroy, create)                                                     \
    do {                                                                                           \
        __auto_type made = create;                                                                 \
                                                                                                   \
        assert_non_null(made);                                                                     \
        made->handle ^= 0xdead;                                                                    \
        assert_int_equal(destroy(made), ENOENT);                                                   \
        made->handle ^= 0xdead;                                                                    \
        assert_int_equal(destroy(made), 0);                                                        \
    } while (0)

static void a_wrong_handle_destroys_nothing(void **state)
{
    EXPECT_HANDLE_CHECKED(ibv_dealloc_pd, ibv_alloc_pd(pair.context));
    EXPECT_HANDLE_CHECKED(ibv_dealloc_pd, alloc_parent(pair.pd, NULL));
    EXPECT_HANDLE_CHECKED(ibv_dereg_mr, ibv_reg_mr(pair.pd, pair.memory, 1, 0));
    EXPECT_HANDLE_CHECKED(ibv_dealloc_mw, ibv_alloc_mw(pair.pd, IBV_MW_TYPE_1));
    EXPECT_HANDLE_CHECKED(ibv_destroy_ah, create_ah(pair.pd));
    EXPECT_HANDLE_CHECKED(ibv_destroy_cq, ibv_create_cq(pair.context, 1, NULL, NULL, 0));
    EXPECT_HANDLE_CHECKED(ibv_destroy_srq, create_srq(pair.pd));
    EXPECT_HANDLE_CHECKED(ibv_destroy_qp, create_qp(pair.pd));

    pair.mr->handle++;
    assert_int_equal(ibv_dereg_mr(pair.mr), ENOENT);
    pair.mr->handle--;
    expect_write(pair.mr, (uintptr_t)pair.memory + 1, pair.memory + 1);
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        CASE(a_parent_domain_protects_as_its_pd),
        CASE(domains_are_busy_while_they_are_used),
        CASE(bad_domains_are_refused),
        CASE(a_wrong_handle_destroys_nothing),
    };

    return cmocka_run_group_tests(cases, NULL, NULL);
}
