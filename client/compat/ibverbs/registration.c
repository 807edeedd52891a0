#include "client/compat/ibverbs/registration.h"

#include "client/compat/adopt/maps.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>
#include <verbsd_private.h>

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(address, length) 0
#endif

/* The kernel pins pages for writing if a region has any of these. */
#define WRITING_ACCESS                                                                             \
    (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC |                 \
     IBV_ACCESS_MW_BIND)

/* The buffers that a region has of the program's own files. They go with it. */
struct file_buffers {
    size_t count;
    uint64_t ids[];
};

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
    if (!mr->files)
        mr->files = calloc(1, sizeof(*mr->files) + mr->hold->extent_count * sizeof(uint64_t));
    if (!mr->files)
        return -ENOMEM;
    result = verbsd_share_file(mr->object.verbsd, extent->fd, &buffer);
    if (result == 0)
        *buffer_id = mr->files->ids[mr->files->count++] = buffer.id;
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
    adopt_close_files(mr->hold);
    if (result >= 0)
        result = verbsd_reg_mr_extents(mr->object.verbsd, handle_of(pd, mr->ibv.pd), extents, count,
                                       mr->iova, mr->access, handle);
    free(extents);
    return result;
}

void registration_release(struct mr *mr)
{
    for (size_t i = 0; mr->files && i < mr->files->count; i++)
        verbsd_destroy(mr->object.verbsd, mr->files->ids[i], 0, NULL);
    free(mr->files);
    mr->files = NULL;
    adopt_release(mr->hold);
    mr->hold = NULL;
}

static int register_moved_pages(struct mr *mr, verbsd_mr *handle)
{
    struct adopt_error error;
    int result = (is_software(mr->ibv.context) ? adopt_range : adopt_range_or_files)(
        mr->ibv.addr, mr->ibv.length, mr->access & WRITING_ACCESS, &mr->hold, &error);

    if (result == 0)
        return register_hold(mr, handle);
    /* Those two are the program's mistakes, which it would meet on any device. */
    if (result != -EINVAL && result != -EFAULT)
        report_once(error.message);
    return result;
}

static int register_by_address(struct mr *mr, verbsd_mr *handle)
{
    int result = mr->access & IBV_ACCESS_ON_DEMAND ? 0 : check_protection(mr);

    if (result == 0)
        result = register_range(mr, handle);
    if (result == 0)
        mr->object.context->connection->has_ranges = true;
    return result;
}

static int register_memory(struct mr *mr, verbsd_mr *handle)
{
    bool on_demand = mr->access & IBV_ACCESS_ON_DEMAND;

    if (mr->ibv.length == 0)
        return register_range(mr, handle);
    if (is_software(mr->ibv.context) && (on_demand || !wants_zero_copy()) &&
        verbsd_share_address_space(mr->object.verbsd) == 0)
        return register_by_address(mr, handle);
    return on_demand ? -EOPNOTSUPP : register_moved_pages(mr, handle);
}

int registration_make(struct mr *mr, verbsd_mr *handle)
{
    int result = register_memory(mr, handle);

    if (result < 0)
        registration_release(mr);
    else if ((mr->access & WRITING_ACCESS) && mr->ibv.length < SIZE_MAX)
        /* Memcheck does not see the daemon's writes. */
        (void)VALGRIND_MAKE_MEM_DEFINED_IF_ADDRESSABLE(mr->ibv.addr, mr->ibv.length);
    return result;
}

/*
 * Yama lets a private daemon use process_vm_writev() only if it descends from a process that is
 * named here. This comes before main(), so that a program's own choice takes its place.
 */
__attribute__((constructor)) static void admit_private_daemon(void)
{
    const char *ancestor = secure_getenv("VERBSD_PTRACER");
    int saved = errno;

    if (ancestor)
        prctl(PR_SET_PTRACER, strtoul(ancestor, NULL, 10));
    errno = saved;
}
