/* Memory regions. */
#include "client/compat/ibverbs/operations.h"
#include "client/compat/ibverbs/undeclared.h"

#include <stdlib.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* The kernel pins pages for writing if a region has any of these. */
#define WRITING_ACCESS                                                                             \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC |                 \
     IBV_ACCESS_MW_BIND)

static int register_hold(struct mr *mr, struct ibv_pd *pd, verbsd_mr *handle)
{
    size_t count = mr->hold->extent_count;
    struct verbsd_extent *extents = calloc(count, sizeof(*extents));
    int result = extents ? 0 : -ENOMEM;

    for (size_t i = 0; i < count && result >= 0; i++) {
        const struct adopt_extent *extent = &mr->hold->extents[i];

        extents[i] = (struct verbsd_extent){.offset = extent->offset, .length = extent->length};
        result =
            connection_share_file(mr->object.context->connection, extent, &extents[i].buffer_id);
    }
    if (result >= 0)
        result = verbsd_reg_mr_extents(mr->object.verbsd, handle_of(pd, pd), extents, count,
                                       mr->iova, mr->access, handle);
    free(extents);
    return result;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access)
{
    struct adopt_error error;
    verbsd_mr handle;
    struct mr *mr;
    int result;

    if (access & IBV_ACCESS_ON_DEMAND)
        return as_null(-EOPNOTSUPP);
    mr = object_new(pd->context, sizeof(*mr));
    if (!mr)
        return NULL;
    mr->iova = iova;
    mr->access = access;

    result = adopt_range(addr, length, access & WRITING_ACCESS, &mr->hold, &error);
    if (result < 0) {
        /* Those two are the program's mistakes, which it would meet on any device. */
        if (result != -EINVAL && result != -EFAULT)
            report_once(error.message);
        return object_refused(&mr->object, result);
    }
    result = register_hold(mr, pd, &handle);
    if (result < 0) {
        adopt_release(mr->hold);
        return object_refused(&mr->object, result);
    }
    mr->ibv = (struct ibv_mr){
        .context = pd->context,
        .pd = pd,
        .addr = addr,
        .length = length,
        .handle = object_bind(&mr->object, handle.id),
        .lkey = handle.lkey,
        .rkey = handle.rkey,
    };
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
    adopt_release(mr->hold);
    object_release(&mr->object);
    return 0;
}

void memory_release_regions(struct context *context)
{
    list_for_each_safe (mr, &context->regions, struct mr, link) {
        list_remove(&mr->link);
        adopt_release(mr->hold);
        mr->hold = NULL;
    }
}

/* Gives `mr` the registration that `other` has, and `other` the one that `mr` had. */
static void swap_registrations(struct mr *mr, struct mr *other)
{
    struct mr old = *mr;

    mr->hold = other->hold;
    mr->iova = other->iova;
    mr->access = other->access;
    mr->ibv = other->ibv;
    object_bind(&mr->object, other->object.id);
    other->hold = old.hold;
    other->object.id = old.object.id;
}

/* Registers anew, so the keys change, as they may. A failure leaves the region as it was. */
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
    error = object_destroy_remote(&mr->object);
    if (!error)
        swap_registrations(mr, wrapper_of(mr, replacement));
    ibv_dereg_mr(replacement);
    if (!error)
        return 0;
    errno = error;
    return IBV_REREG_MR_ERR_CMD;
}

/* Registered memory is always safe across fork(): the child gets a copy. */

int ibv_fork_init(void)
{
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
