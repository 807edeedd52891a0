/* Memory regions. */
#include "client/compat/ibverbs/operations.h"
#include "client/compat/ibverbs/registration.h"
#include "client/compat/ibverbs/undeclared.h"

#include <verbsd_private.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

static bool is_on_demand_range(const struct context *context, const struct ibv_pd *pd,
                               const struct ibv_sge *range, unsigned access)
{
    list_for_each (mr, &context->regions, struct mr, link)
        if (mr->ibv.lkey == range->lkey)
            return handle_of(pd, mr->ibv.pd).id == handle_of(pd, pd).id &&
                   !(access & ~mr->access) &&
                   range_fits(range->addr - mr->iova, range->length, mr->ibv.length);
    return false;
}

/* The daemon keeps no translations, so there is nothing to fetch, and only the checks remain. */
static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
                     struct ibv_sge *ranges, uint32_t count)
{
    unsigned access = IBV_ACCESS_ON_DEMAND |
                      (advice == IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE ? IBV_ACCESS_LOCAL_WRITE : 0);
    bool valid = true;

    if (advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT || !is_software(pd->context))
        return as_errno(-EOPNOTSUPP);
    if (flags & ~IBV_ADVISE_MR_FLAG_FLUSH)
        return as_errno(-EINVAL);
    pthread_mutex_lock(&pd->context->mutex);
    for (uint32_t i = 0; i < count && valid; i++)
        valid = is_on_demand_range(context_of(pd->context), pd, &ranges[i], access);
    pthread_mutex_unlock(&pd->context->mutex);
    return as_errno(valid ? 0 : -EFAULT);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access)
{
    struct mr *mr = object_new(pd->context, sizeof(*mr));
    verbsd_mr handle;
    int result;

    if (!mr)
        return NULL;
    mr->iova = iova;
    mr->access = access;
    mr->ibv = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = addr, .length = length};
    result = registration_make(mr, &handle);
    if (result < 0)
        return object_refused(&mr->object, result);
    mr->ibv.handle = object_bind(&mr->object, handle.id);
    mr->ibv.lkey = handle.lkey;
    mr->ibv.rkey = handle.rkey;
    object_set_domain(&mr->object, pd);
    pthread_mutex_lock(&pd->context->mutex);
    list_append(&mr->object.context->regions, &mr->link);
    pthread_mutex_unlock(&pd->context->mutex);
    return &mr->ibv;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                               int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

int ibv_dereg_mr(struct ibv_mr *ibv)
{
    struct mr *mr = wrapper_of(mr, ibv);
    int error = object_destroy_remote(&mr->object);

    if (error)
        return error;
    pthread_mutex_lock(&ibv->context->mutex);
    list_remove(&mr->link);
    pthread_mutex_unlock(&ibv->context->mutex);
    registration_release(mr);
    object_release(&mr->object);
    return 0;
}

void memory_release_regions(struct context *context)
{
    list_for_each_safe (mr, &context->regions, struct mr, link) {
        list_remove(&mr->link);
        registration_release(mr);
    }
}

/* Gives `mr` the registration that `other` has, and `other` the one that `mr` had. */
static void swap_registrations(struct mr *mr, struct mr *other)
{
    struct mr old = *mr;

    mr->hold = other->hold;
    mr->files = other->files;
    mr->iova = other->iova;
    mr->access = other->access;
    mr->ibv = other->ibv;
    object_bind(&mr->object, other->object.id);
    object_set_domain(&mr->object, mr->ibv.pd);
    other->hold = old.hold;
    other->files = old.files;
    other->object.id = old.object.id;
}

/* Lets a new region go by the keys of an old one. A host device chooses its own, as it may. */
static void hand_over_keys(struct ibv_mr *old, struct ibv_mr *new)
{
    if (!is_software(old->context) ||
        verbsd_exchange_keys(verbsd_of(old->context), handle_of(mr, old), handle_of(mr, new)) < 0)
        return;
    new->lkey = old->lkey;
    new->rkey = old->rkey;
}

/* Registers anew. A failure leaves the region as it was. */
int ibv_rereg_mr(struct ibv_mr *ibv, int flags, struct ibv_pd *pd, void *addr, size_t length,
                 int access)
{
    bool moves = flags & IBV_REREG_MR_CHANGE_TRANSLATION;
    struct mr *mr = wrapper_of(mr, ibv);
    struct ibv_mr *replacement;
    int error;

    if (!(flags & IBV_REREG_MR_CHANGE_PD))
        pd = ibv->pd;
    if ((flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) || (moves && (!addr || !length)) || !pd ||
        pd->context != ibv->context || (access && !(flags & IBV_REREG_MR_CHANGE_ACCESS))) {
        errno = EINVAL;
        return IBV_REREG_MR_ERR_INPUT;
    }
    replacement =
        ibv_reg_mr_iova2(pd, moves ? addr : ibv->addr, moves ? length : ibv->length,
                         moves ? (uintptr_t)addr : mr->iova,
                         flags & IBV_REREG_MR_CHANGE_ACCESS ? (unsigned)access : mr->access);
    if (!replacement)
        return IBV_REREG_MR_ERR_CMD;
    if (ibv->handle == mr->object.handle)
        hand_over_keys(ibv, replacement);
    error = object_destroy_remote(&mr->object);
    if (!error)
        swap_registrations(mr, wrapper_of(mr, replacement));
    ibv_dereg_mr(replacement);
    if (!error)
        return 0;
    errno = error;
    return IBV_REREG_MR_ERR_CMD;
}

void memory_install(struct verbs_context *context)
{
    context->advise_mr = advise_mr;
}

/* Registered memory is safe across fork() without this, but moved pages are then copied. */
int ibv_fork_init(void)
{
    adopt_skip_fork_copies();
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

int ibv_dontfork_range(void *address, size_t size)
{
    return 0;
}

int ibv_dofork_range(void *address, size_t size)
{
    return 0;
}
