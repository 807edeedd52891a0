/* Protection and XRC domains, regions, and the check of a work request's SGEs against them. */
#include "daemon/device/ibverbs/backend.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>

/* Not passed on: IBV_ACCESS_HUGETLB is a hint, and an iova of 0 makes a region zero-based. */
#define PASSED_ACCESS                                                                              \
    (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_MW_BIND | IBV_ACCESS_OPTIONAL_RANGE)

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
    ibverbs_object_add(context, &pd->object, KIND_PD);
    pd->base = (struct device_pd){base, context->driver->largest_page,
                                  context->driver->page_within_length};
    *made = &pd->base;
    return 0;
}

int ibverbs_dealloc_pd(struct device_pd *pd, struct error *error)
{
    return ibverbs_object_destroy(pd->context, &pd_of(pd)->object, error);
}

static int explain_xrcd(const struct device *device, const struct device_xrcd_attr *attr, int code,
                        struct error *error)
{
    if (code == -EAGAIN && !(attr->oflags & O_CREAT))
        return refuse(error, EAGAIN, "the file has no XRC domain on %s, and O_CREAT was not given",
                      device->name);
    if (code == -EINVAL && attr->fd >= 0 && (attr->oflags & O_EXCL))
        return refuse(error, EINVAL, "the file has an XRC domain on %s, and O_EXCL was given",
                      device->name);
    return ibverbs_explain(device, code, error, "open an XRC domain");
}

int ibverbs_open_xrcd(struct device_context *base, const struct device_xrcd_attr *attr,
                      struct device_xrcd **made, struct error *error)
{
    struct ibverbs_context *context = context_of(base);
    struct ibv_xrcd_init_attr init = {
        .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
        .fd = attr->fd,
        .oflags = attr->oflags & (O_CREAT | O_EXCL),
    };
    struct ibverbs_xrcd *xrcd = calloc(1, sizeof(*xrcd));
    int result;

    if (!xrcd)
        return refuse_no_memory(error);
    result = verbs_create(xrcd->object.xrcd, ibv_open_xrcd(context->verbs, &init));
    if (result < 0) {
        free(xrcd);
        return explain_xrcd(base->device, attr, result, error);
    }
    ibverbs_object_add(context, &xrcd->object, KIND_XRCD);
    xrcd->base.context = base;
    *made = &xrcd->base;
    return 0;
}

int ibverbs_close_xrcd(struct device_xrcd *xrcd, struct error *error)
{
    return ibverbs_object_destroy(xrcd->context, &xrcd_of(xrcd)->object, error);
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
    int result = check_placement(pd, attr, error);

    if (result < 0)
        return result;
    mr = calloc(1, sizeof(*mr));
    if (!mr)
        return refuse_no_memory(error);
    result = verbs_create(mr->object.mr,
                          ibv_reg_mr_iova2(pd_of(pd)->object.pd, attr->address, attr->length,
                                           attr->iova, attr->access & PASSED_ACCESS));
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
    ibverbs_object_add(context, &mr->object, KIND_MR);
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
