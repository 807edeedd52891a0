/* Protection domains, regions, and the check of a request's addresses against them. */
#include "daemon/device/ibverbs/backend.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define OFFERED_ACCESS                                                                             \
    (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_MW_BIND | IBV_ACCESS_OPTIONAL_RANGE)
/* Accepted, and not passed on: one is a hint, and an iova of 0 has the effect of the other. */
#define IMPLIED_ACCESS (IBV_ACCESS_HUGETLB | IBV_ACCESS_ZERO_BASED)

#define LARGEST_MLX_PAGE (UINT64_C(1) << 31)

/*
 * mlx4 takes a page as large as the address and the bus address agree, however short the region
 * (mlx4_ib_umem_calc_optimal_mtt_size). Before Linux 5.11, mlx5 takes one as large as both are
 * aligned, up to the region's length (mlx5_ib_cont_pages).
 */
static void describe_pages(const struct ibverbs_driver *driver, struct device_pd *pd)
{
    pd->page_within_length = strcmp(driver->name, "mlx5") == 0;
    if (pd->page_within_length || strcmp(driver->name, "mlx4") == 0)
        pd->largest_page = LARGEST_MLX_PAGE;
}

int ibverbs_alloc_pd(struct device_context *base, struct device_pd **made, struct error *error)
{
    struct ibverbs_context *context = context_of(base);
    struct ibverbs_pd *pd = calloc(1, sizeof(*pd));
    int result;

    if (!pd)
        return refuse_no_memory(error);
    result = verbs_create(pd->object.pd, ibv_alloc_pd(context->verbs));
    if (result < 0) {
        free(pd);
        return ibverbs_explain(base->device, result, error, "allocate a PD");
    }
    ibverbs_object_add(context, &pd->object, IBVERBS_PD);
    pd->base.context = base;
    describe_pages(context->driver, &pd->base);
    *made = &pd->base;
    return 0;
}

int ibverbs_dealloc_pd(struct device_pd *pd, struct error *error)
{
    return ibverbs_object_destroy(pd->context, &pd_of(pd)->object, error);
}

static int check_region(const struct device_mr_attr *attr, struct error *error)
{
    unsigned unknown = attr->access & ~(unsigned)(OFFERED_ACCESS | IMPLIED_ACCESS);

    if (attr->access & IBV_ACCESS_ON_DEMAND)
        return refuse(error, EOPNOTSUPP, "on-demand paging is not offered");
    if (unknown)
        return refuse(error, EINVAL, "unknown access flags %#x", unknown);
    if ((attr->access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) &&
        !(attr->access & IBV_ACCESS_LOCAL_WRITE))
        return refuse(error, EINVAL, "remote write and atomic access need IBV_ACCESS_LOCAL_WRITE");
    if ((attr->access & IBV_ACCESS_ZERO_BASED) && attr->iova != 0)
        return refuse(error, EINVAL, "a zero-based region needs an iova of 0");
    if (!range_fits(attr->iova, attr->length, UINT64_MAX))
        return refuse(error, EINVAL, "%" PRIu64 " bytes at iova %#" PRIx64 " wrap around",
                      attr->length, attr->iova);
    return 0;
}

/* The kernel compares the offsets in the first page, and no more. */
static int check_placement(const struct device_pd *pd, const struct device_mr_attr *attr,
                           struct error *error)
{
    uint64_t modulus = device_iova_modulus(pd, attr->iova, attr->length);

    if (!attr->length ||
        ((uintptr_t)attr->address ^ attr->iova) % modulus < (uint64_t)getpagesize())
        return 0;
    return refuse(error, EINVAL,
                  "%s could reach the wrong pages: the region's mapping and its iova %#" PRIx64
                  " differ modulo %#" PRIx64,
                  pd->context->device->name, attr->iova, modulus);
}

int ibverbs_reg_mr(struct device_pd *pd, const struct device_mr_attr *attr, struct device_mr **made,
                   struct error *error)
{
    struct ibverbs_context *context = context_of(pd->context);
    struct ibverbs_mr *mr;
    int result = check_region(attr, error);

    if (result < 0 || (result = check_placement(pd, attr, error)) < 0)
        return result;
    mr = calloc(1, sizeof(*mr));
    if (!mr)
        return refuse_no_memory(error);
    result = verbs_create(mr->object.mr,
                          ibv_reg_mr_iova2(pd_of(pd)->object.pd, attr->address, attr->length,
                                           attr->iova, attr->access & OFFERED_ACCESS));
    if (result < 0) {
        free(mr);
        return ibverbs_explain_registration(pd->context->device, result, attr->length, error);
    }
    mr->base = (struct device_mr){pd->context, mr->object.mr->lkey, mr->object.mr->rkey};
    mr->pd = pd_of(pd)->object.pd;
    mr->iova = attr->iova;
    mr->length = attr->length;
    mr->access = attr->access;

    pthread_mutex_lock(&context->regions_lock);
    result = keymap_insert(&context->regions, &mr->base.lkey);
    pthread_mutex_unlock(&context->regions_lock);
    if (result < 0) {
        ibv_dereg_mr(mr->object.mr);
        free(mr);
        return refuse_no_memory(error);
    }
    ibverbs_object_add(context, &mr->object, IBVERBS_MR);
    *made = &mr->base;
    return 0;
}

int ibverbs_dereg_mr(struct device_mr *base, struct error *error)
{
    struct ibverbs_context *context = context_of(base->context);
    struct ibverbs_mr *mr = mr_of(base);
    int result = ibverbs_object_release(context, &mr->object, error);

    /* rxe says EINVAL. */
    if ((result == -EINVAL || result == -EBUSY) && (mr->access & IBV_ACCESS_MW_BIND))
        return refuse(error, EBUSY, "a window is still bound to the region");
    if (result < 0)
        return result;

    /* Work that passed the check since the release has a dead key, which the device refuses. */
    pthread_mutex_lock(&context->regions_lock);
    keymap_remove(&context->regions, &base->lkey);
    pthread_mutex_unlock(&context->regions_lock);
    ibverbs_object_free(&mr->object);
    return 0;
}

int ibverbs_check_range(const struct ibverbs_mr *mr, uint64_t address, uint64_t length,
                        struct error *why)
{
    if (address >= mr->iova && range_fits(address - mr->iova, length, mr->length))
        return 0;
    return refuse(why, EFAULT,
                  "lkey %#x covers %#" PRIx64 "..%#" PRIx64 "; %" PRIu64 " bytes at %#" PRIx64
                  " do not lie within it",
                  mr->base.lkey, mr->iova, mr->iova + mr->length, length, address);
}

static int check_sge(const struct ibverbs_context *context, const struct ibv_pd *pd,
                     const struct ibv_sge *sge, bool written, struct error *why)
{
    uint32_t *key = keymap_find(&context->regions, sge->lkey);
    const struct ibverbs_mr *mr = key ? container_of(key, struct ibverbs_mr, base.lkey) : NULL;

    if (!mr || mr->pd != pd)
        return refuse(why, EFAULT, "lkey %#x names no region of the queue's PD", sge->lkey);
    if (written && !(mr->access & IBV_ACCESS_LOCAL_WRITE))
        return refuse(why, EFAULT, "the region of lkey %#x lacks IBV_ACCESS_LOCAL_WRITE",
                      sge->lkey);
    return ibverbs_check_range(mr, sge->addr, sge->length, why);
}

int ibverbs_check_sges(struct ibverbs_context *context, const struct ibv_pd *pd,
                       const struct ibv_sge *sg_list, unsigned count, bool written,
                       struct ibv_sge *checked, struct error *why)
{
    int kept = 0, result = 0;

    pthread_mutex_lock(&context->regions_lock);
    for (unsigned i = 0; i < count && result == 0; i++) {
        checked[kept] = sg_list[i];
        if (checked[kept].length > 0) /* mlx4 would take 0 for 2 GiB */
            result = check_sge(context, pd, &checked[kept++], written, why);
    }
    pthread_mutex_unlock(&context->regions_lock);
    return result < 0 ? result : kept;
}
