/* Memory regions. */
#include "client/compat/adopt/maps.h"
#include "client/compat/ibverbs/operations.h"
#include "client/compat/ibverbs/undeclared.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <verbsd_private.h>

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(address, length) 0
#endif

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* The kernel pins pages for writing if a region has any of these. */
#define WRITING_ACCESS                                                                             \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC |                 \
     IBV_ACCESS_MW_BIND)

/* The buffers that a region has of the program's own files. They go with it. */
struct registration {
    size_t count;
    uint64_t buffer_ids[];
};

static bool is_software(struct ibv_context *context)
{
    return ibv_get_device_index(context->device) < 0;
}

static bool wants_zero_copy(void)
{
    const char *value = secure_getenv("VERBSD_ZERO_COPY");

    return value && *value && strcmp(value, "0") != 0;
}

struct coverage {
    uint64_t next, end;
    int protection;
};

static int check_mapping(const struct mapping *mapping, void *argument)
{
    struct coverage *coverage = argument;
    uint64_t last_page = align_down(MIN(mapping->end, coverage->end) - 1, getpagesize());

    if (mapping->start > coverage->next || (coverage->protection & ~mapping->protection))
        return -EFAULT;
    coverage->next = mapping->end;
    /* A mapping can reach past the end of its file. */
    if (mapping->inode && madvise((void *)last_page, 1, MADV_POPULATE_READ) < 0 && errno == EFAULT)
        return -EFAULT;
    return 0;
}

/* What pinning would check. The daemon cannot, and would write through read-only pages. */
static int check_protection(const struct mr *mr)
{
    struct coverage coverage = {
        .next = (uintptr_t)mr->ibv.addr,
        .end = (uintptr_t)mr->ibv.addr + mr->ibv.length,
        .protection = mr->access & WRITING_ACCESS ? PROT_READ | PROT_WRITE : PROT_READ,
    };
    int result;

    if (coverage.end < coverage.next)
        return -EINVAL;
    result = maps_walk(coverage.next, coverage.end, check_mapping, &coverage);
    return result == 0 && coverage.next < coverage.end ? -EFAULT : result;
}

static int register_range(struct mr *mr, verbsd_mr *handle)
{
    return verbsd_reg_range(mr->object.verbsd, handle_of(pd, mr->ibv.pd), mr->ibv.addr,
                            mr->ibv.length, mr->iova, mr->access, handle);
}

static int share_extent(struct mr *mr, const struct adopt_extent *extent, uint64_t *buffer_id)
{
    verbsd_buffer buffer;
    int result;

    if (!extent->is_program_file)
        return connection_share_file(mr->object.context->connection, extent, buffer_id);
    if (!mr->registration)
        mr->registration =
            calloc(1, sizeof(*mr->registration) + mr->hold->extent_count * sizeof(uint64_t));
    if (!mr->registration)
        return -ENOMEM;
    result = verbsd_share_file(mr->object.verbsd, extent->fd, &buffer);
    if (result == 0)
        *buffer_id = mr->registration->buffer_ids[mr->registration->count++] = buffer.id;
    return result;
}

static int register_hold(struct mr *mr, verbsd_mr *handle)
{
    size_t count = mr->hold->extent_count;
    struct verbsd_extent *extents = calloc(count, sizeof(*extents));
    int result = extents ? 0 : -ENOMEM;

    for (size_t i = 0; i < count && result >= 0; i++) {
        const struct adopt_extent *extent = &mr->hold->extents[i];

        extents[i] = (struct verbsd_extent){.offset = extent->offset, .length = extent->length};
        result = share_extent(mr, extent, &extents[i].buffer_id);
    }
    if (result >= 0)
        result = verbsd_reg_mr_extents(mr->object.verbsd, handle_of(pd, mr->ibv.pd), extents, count,
                                       mr->iova, mr->access, handle);
    free(extents);
    return result;
}

/* Once the daemon has no region over it. */
static void release_memory(struct mr *mr)
{
    for (size_t i = 0; mr->registration && i < mr->registration->count; i++)
        verbsd_destroy(mr->object.verbsd, mr->registration->buffer_ids[i], 0, NULL);
    free(mr->registration);
    mr->registration = NULL;
    adopt_release(mr->hold);
    mr->hold = NULL;
}

static int register_moved_pages(struct mr *mr, verbsd_mr *handle)
{
    struct adopt_error error;
    int result =
        adopt_range(mr->ibv.addr, mr->ibv.length, mr->access & WRITING_ACCESS, &mr->hold, &error);

    if (result == 0)
        return register_hold(mr, handle);
    /* Those two are the program's mistakes, which it would meet on any device. */
    if (result != -EINVAL && result != -EFAULT)
        report_once(error.message);
    return result;
}

static int register_memory(struct mr *mr, verbsd_mr *handle)
{
    bool on_demand = mr->access & IBV_ACCESS_ON_DEMAND;
    int result = -EOPNOTSUPP;

    if (mr->ibv.length == 0)
        return register_range(mr, handle);
    if (is_software(mr->ibv.context) && (on_demand || !wants_zero_copy()))
        result = list_is_empty(&mr->object.context->regions) || on_demand || wants_zero_copy()
                     ? verbsd_share_address_space(mr->object.verbsd)
                     : 0;
    if (on_demand)
        return result < 0 ? -EOPNOTSUPP : register_range(mr, handle);
    if (result < 0)
        return register_moved_pages(mr, handle);
    result = check_protection(mr);
    return result < 0 ? result : register_range(mr, handle);
}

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
    result = register_memory(mr, &handle);
    if (result < 0) {
        release_memory(mr);
        return object_refused(&mr->object, result);
    }
    /* Memcheck does not see the daemon's writes. */
    if ((access & WRITING_ACCESS) && length < SIZE_MAX)
        (void)VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(addr, length);
    mr->ibv.handle = object_bind(&mr->object, handle.id);
    mr->ibv.lkey = handle.lkey;
    mr->ibv.rkey = handle.rkey;
    object_set_domain(&mr->object, pd);
    pthread_mutex_lock(&pd->context->mutex);
    mr->object.context->ibv.advise_mr = advise_mr;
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
    release_memory(mr);
    object_release(&mr->object);
    return 0;
}

void memory_release_regions(struct context *context)
{
    list_for_each_safe (mr, &context->regions, struct mr, link) {
        list_remove(&mr->link);
        release_memory(mr);
    }
}

/* Gives `mr` the registration that `other` has, and `other` the one that `mr` had. */
static void swap_registrations(struct mr *mr, struct mr *other)
{
    struct mr old = *mr;

    mr->hold = other->hold;
    mr->registration = other->registration;
    mr->iova = other->iova;
    mr->access = other->access;
    mr->ibv = other->ibv;
    object_bind(&mr->object, other->object.id);
    object_set_domain(&mr->object, mr->ibv.pd);
    other->hold = old.hold;
    other->registration = old.registration;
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

/* Registered memory is safe across fork() without this, but moved pages are then copied. */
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
