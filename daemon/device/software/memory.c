#include "daemon/device/software/memory.h"

#include <inttypes.h>

#define REMOTE_MODIFY (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define REMOTE_ACCESS (REMOTE_MODIFY | IBV_ACCESS_REMOTE_READ)

struct soft_mr {
    struct device_mr base;
    struct soft_grant grant;
    unsigned window_count;
};

struct soft_mw {
    struct device_mw base;
    struct soft_grant grant;
    struct soft_mr *mr; /* while bound */
};

int soft_alloc_pd(struct device_context *context, struct device_pd **pd, struct error *error)
{
    *pd = soft_object_new(context, KIND_PD, sizeof(**pd), error);
    if (!*pd)
        return -ENOMEM;
    (*pd)->context = context;
    return 0;
}

int soft_dealloc_pd(struct device_pd *pd, struct error *error)
{
    soft_object_free(pd->context, KIND_PD, pd);
    return 0;
}

static bool issue_key(struct soft_grant *grant)
{
    struct soft_device *device = soft_device_of(grant->pd->context);
    uint32_t number = numbers_add(&device->keys, grant);

    grant->key = number << SOFT_KEY_TAG_BITS | ++device->latest_key_tag;
    return number != 0;
}

static void revoke_key(const struct soft_grant *grant)
{
    numbers_remove(&soft_device_of(grant->pd->context)->keys, grant->key >> SOFT_KEY_TAG_BITS);
}

int soft_reg_mr(struct device_pd *pd, const struct device_mr_attr *attr, struct device_mr **mr,
                struct error *error)
{
    struct soft_mr *region = soft_object_new(pd->context, KIND_MR, sizeof(*region), error);

    if (!region)
        return -ENOMEM;
    region->grant = (struct soft_grant){
        .access = attr->access,
        .pd = pd,
        .start = {attr->address, attr->space, attr->access & IBV_ACCESS_ON_DEMAND},
        .iova = attr->iova,
        .length = attr->length,
        .valid = true,
    };
    if (!issue_key(&region->grant)) {
        soft_object_free(pd->context, KIND_MR, region);
        return refuse_no_memory(error);
    }
    region->base.context = pd->context;
    region->base.lkey = region->base.rkey = region->grant.key;
    *mr = &region->base;
    return 0;
}

static int check_unbound(const struct device_mr *mr, struct error *error)
{
    unsigned windows = container_of(mr, struct soft_mr, base)->window_count;

    if (windows > 0)
        return refuse(error, EBUSY, "the MR with lkey 0x%x has %u window%s bound to it", mr->lkey,
                      windows, soft_plural(windows));
    return 0;
}

int soft_dereg_mr(struct device_mr *mr, struct error *error)
{
    struct soft_mr *region = container_of(mr, struct soft_mr, base);

    if (check_unbound(mr, error) < 0)
        return -EBUSY;
    revoke_key(&region->grant);
    soft_object_free(mr->context, KIND_MR, region);
    return 0;
}

static void take_key(struct device_mr *mr, uint32_t key)
{
    struct soft_grant *grant = &container_of(mr, struct soft_mr, base)->grant;

    mr->lkey = mr->rkey = grant->key = key;
    numbers_replace(&soft_device_of(mr->context)->keys, key >> SOFT_KEY_TAG_BITS, grant);
}

int soft_exchange_keys(struct device_mr *first, struct device_mr *second, struct error *error)
{
    uint32_t first_key = first->lkey;

    if (check_unbound(first, error) < 0 || check_unbound(second, error) < 0)
        return -EBUSY;
    take_key(first, second->lkey);
    take_key(second, first_key);
    return 0;
}

int soft_alloc_mw(struct device_pd *pd, enum ibv_mw_type type, struct device_mw **mw,
                  struct error *error)
{
    struct soft_mw *window = soft_object_new(pd->context, KIND_MW, sizeof(*window), error);

    if (!window)
        return -ENOMEM;
    window->grant = (struct soft_grant){.pd = pd, .window_type = type};
    if (!issue_key(&window->grant)) {
        soft_object_free(pd->context, KIND_MW, window);
        return refuse_no_memory(error);
    }
    window->base = (struct device_mw){.context = pd->context, .rkey = window->grant.key};
    *mw = &window->base;
    return 0;
}

static void unbind(struct soft_mw *window)
{
    if (window->mr) {
        window->mr->window_count--;
        soft_fence_completions(window->base.context);
    }
    window->mr = NULL;
    window->grant.valid = false;
    window->grant.qp_num = 0;
}

int soft_dealloc_mw(struct device_mw *mw, struct error *error)
{
    struct soft_mw *window = container_of(mw, struct soft_mw, base);

    unbind(window);
    revoke_key(&window->grant);
    soft_object_free(mw->context, KIND_MW, window);
    return 0;
}

static bool may_rebind(const struct soft_grant *window, const struct device_pd *pd,
                       const struct device_bind *bind, struct soft_fault *fault)
{
    if (!window || !window->window_type)
        return soft_fault_public(fault, "the window was deallocated before its turn");
    if (window->pd != pd)
        return soft_fault_public(fault, "the window and the QP are in different PDs");
    if (window->window_type == IBV_MW_TYPE_1) {
        if (bind->access & IBV_ACCESS_ZERO_BASED)
            return soft_fault_public(fault, "a type 1 window cannot be zero-based");
        return true;
    }
    if (window->valid)
        return soft_fault_public(
            fault, "the type 2 window is still bound, with rkey 0x%x; invalidate it first",
            window->key);
    if (bind->length == 0)
        return soft_fault_public(fault, "a type 2 window cannot be bound to 0 bytes");
    return true;
}

static bool may_back_window(const struct soft_grant *region, const struct device_pd *pd,
                            const struct device_bind *bind, struct soft_fault *fault)
{
    if (!region || region->window_type)
        return soft_fault_public(fault, "the MR was deregistered before its turn");
    if (region->pd != pd)
        return soft_fault_public(fault, "the MR and the window are in different PDs");
    if (!(region->access & IBV_ACCESS_MW_BIND))
        return soft_fault_public(fault, "the MR with lkey 0x%x lacks IBV_ACCESS_MW_BIND",
                                 region->key);
    if ((bind->access & REMOTE_MODIFY) && !(region->access & IBV_ACCESS_LOCAL_WRITE))
        return soft_fault_public(
            fault, "the window is writable, but the MR with lkey 0x%x lacks IBV_ACCESS_LOCAL_WRITE",
            region->key);
    if (!range_fits(bind->addr - region->iova, bind->length, region->length))
        return soft_fault_public(fault,
                                 "the MR covers 0x%" PRIx64 "..0x%" PRIx64 "; a window of %" PRIu64
                                 " bytes at 0x%" PRIx64 " does not fit in it",
                                 region->iova, region->iova + region->length, bind->length,
                                 bind->addr);
    return true;
}

bool soft_bind_window(const struct soft_qp *qp, const struct soft_send *send,
                      struct soft_fault *fault)
{
    const struct device_pd *pd = qp->pd;
    const struct device_bind *bind = &send->wr.bind;
    struct soft_grant *grant = soft_find_grant(pd, send->window_key);
    struct soft_grant *region = soft_find_grant(pd, send->region_key);

    if (region && region->key != send->region_key)
        region = NULL;
    if (!may_rebind(grant, pd, bind, fault) ||
        (bind->length > 0 && !may_back_window(region, pd, bind, fault)))
        return false;

    struct soft_mw *window = container_of(grant, struct soft_mw, grant);

    unbind(window);
    grant->key = (grant->key >> SOFT_KEY_TAG_BITS << SOFT_KEY_TAG_BITS) | (uint8_t)bind->rkey;
    if (bind->length == 0)
        return true;

    window->mr = container_of(region, struct soft_mr, grant);
    window->mr->window_count++;
    grant->access = bind->access & REMOTE_ACCESS;
    grant->start = soft_grant_location(region, bind->addr);
    grant->iova = bind->access & IBV_ACCESS_ZERO_BASED ? 0 : bind->addr;
    grant->length = bind->length;
    grant->qp_num = grant->window_type == IBV_MW_TYPE_2 ? qp->number : 0;
    grant->valid = true;
    return true;
}

bool soft_invalidate(struct device_pd *pd, uint32_t through_qp, uint32_t key,
                     struct soft_fault *fault)
{
    static const char summary[] = "the rkey is not that of a window which it may invalidate";
    const struct share *owner = soft_owner_of(pd->context);
    struct soft_grant *grant = soft_find_grant(pd, key);

    if (!grant || grant->key != key || grant->pd != pd)
        return soft_fault_private(fault, owner, summary,
                                  "rkey 0x%x is not the key of any window in the PD", key);
    if (grant->window_type != IBV_MW_TYPE_2)
        return soft_fault_private(fault, owner, summary,
                                  "rkey 0x%x names %s; only type 2 windows can be invalidated", key,
                                  grant->window_type ? "a type 1 window" : "an MR");
    if (through_qp && grant->valid && grant->qp_num != through_qp)
        return soft_fault_private(fault, owner, summary,
                                  "rkey 0x%x names a window that serves only QP %u", key,
                                  grant->qp_num);
    unbind(container_of(grant, struct soft_mw, grant));
    return true;
}
