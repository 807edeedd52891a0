#include "daemon/core/memory.h"

#include "daemon/core/description.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define REQUIRED_SEALS (F_SEAL_SHRINK | F_SEAL_GROW)
#define UNMAP_STEP (UINT64_C(2) << 20)
/* Address space runs out too, so a mapping counts once more for each of these that it spans. */
#define BYTES_PER_MAPPING (UINT64_C(1) << 30)
/* A search for a mapping to share gives up after this many, most recently used first. */
#define MAX_MAPPINGS_SEARCHED 256

struct mapping {
    struct list link; /* in its buffer, if it can be shared */
    struct job job;
    struct account *account;
    char *address;
    uint64_t offset, length;
    size_t references, charge;
};

uint64_t memory_page_size(void)
{
    return getpagesize();
}

static void unmap(struct job *job)
{
    struct mapping *mapping = container_of(job, struct mapping, job);

    /* In steps, since the loop's own mmap() and page faults wait for the lock that each holds. */
    for (uint64_t done = 0; done < mapping->length; done += UNMAP_STEP)
        madvise(mapping->address + done, MIN(UNMAP_STEP, mapping->length - done), MADV_DONTNEED);
    munmap(mapping->address, mapping->length);
}

static void free_mapping(struct job *job)
{
    struct mapping *mapping = container_of(job, struct mapping, job);

    account_refund(mapping->account, RESOURCE_MAPPINGS, mapping->charge);
    free(mapping);
}

void mapping_release(struct mapping *mapping)
{
    if (!mapping || --mapping->references)
        return;
    list_remove(&mapping->link);
    crew_submit(&mapping->account->crew, &mapping->job);
}

static int refuse_mapping(uint64_t length, struct error *error)
{
    return refuse(error, errno, "the daemon could not map %" PRIu64 " bytes of a buffer: %m",
                  length);
}

/* Reserves `length` bytes of address space, for `pieces` calls of place(). */
static int mapping_new(struct client *client, uint64_t length, size_t pieces,
                       struct mapping **result, struct error *error)
{
    struct mapping *mapping = malloc(sizeof(*mapping));
    size_t charge = pieces + length / BYTES_PER_MAPPING;
    int status;

    if (!mapping)
        return refuse_no_memory(error);
    status = client_charge(client, RESOURCE_MAPPINGS, charge, error);
    if (status < 0) {
        free(mapping);
        return status;
    }
    *mapping = (struct mapping){
        .job = {.work = unmap, .done = free_mapping},
        .account = client->account,
        .address =
            mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0),
        .length = length,
        .references = 1,
        .charge = charge,
    };
    if (mapping->address == MAP_FAILED) {
        status = refuse_mapping(length, error);
        free_mapping(&mapping->job);
        return status;
    }
    *result = mapping;
    return 0;
}

/* The extent's pages. */
static struct extent round_out(const struct extent *extent, uint64_t alignment)
{
    uint64_t start = align_down(extent->offset, alignment);
    uint64_t end = MIN(align_up(extent->offset + extent->length, alignment),
                       align_up(extent->buffer->size, memory_page_size()));

    return (struct extent){extent->buffer, start, end - start};
}

static int map_pages(const struct extent *extents, size_t count, uint64_t alignment,
                     struct mapping **result, struct error *error)
{
    struct mapping *mapping = NULL;
    uint64_t length = 0, placed = 0;
    int status;

    for (size_t i = 0; i < count; i++)
        length += round_out(&extents[i], alignment).length;
    status = mapping_new(extents->buffer->object.client, length, count, &mapping, error);
    if (!mapping)
        return status;
    for (size_t i = 0; i < count; i++) {
        struct extent pages = round_out(&extents[i], alignment);

        if (mmap(mapping->address + placed, pages.length, PROT_READ | PROT_WRITE,
                 MAP_SHARED | MAP_FIXED, pages.buffer->file->fd,
                 (off_t)pages.offset) == MAP_FAILED) {
            status = refuse_mapping(pages.length, error);
            mapping_release(mapping);
            return status;
        }
        placed += pages.length;
    }
    /* Clients' data has no place in the daemon's core dumps. */
    madvise(mapping->address, length, MADV_DONTDUMP);
    mapping->offset = round_out(extents, alignment).offset;
    *result = mapping;
    return 0;
}

static int share_window(const struct extent *extent, struct mapping **result, struct error *error)
{
    struct list *known = &extent->buffer->mappings;
    struct extent windows = round_out(extent, MEMORY_WINDOW_SIZE);
    unsigned searched = 0;
    int status;

    list_for_each (mapping, known, struct mapping, link) {
        if (++searched > MAX_MAPPINGS_SEARCHED)
            break;
        /* A larger one would do, but a byte could then keep gigabytes mapped. */
        if (mapping->offset == windows.offset && mapping->length == windows.length) {
            list_remove(&mapping->link);
            list_prepend(known, &mapping->link);
            mapping->references++;
            *result = mapping;
            return 0;
        }
    }
    status = map_pages(extent, 1, MEMORY_WINDOW_SIZE, result, error);
    if (status == 0)
        list_prepend(known, &(*result)->link);
    return status;
}

static int check_joints(const struct extent *extents, size_t count, struct error *error)
{
    for (size_t i = 1; i < count; i++)
        if ((extents[i - 1].offset + extents[i - 1].length) % memory_page_size() ||
            extents[i].offset % memory_page_size())
            return refuse(error, EINVAL, "extents %zu and %zu do not meet at page boundaries",
                          i - 1, i);
    return 0;
}

int memory_map(const struct extent *extents, size_t count, struct mapping **mapping, void **address,
               struct error *error)
{
    int status = check_joints(extents, count, error);

    if (status < 0)
        return status;
    if (count == 1)
        status = share_window(extents, mapping, error);
    else
        status = map_pages(extents, count, memory_page_size(), mapping, error);
    if (status == 0)
        *address = (*mapping)->address + (extents->offset - (*mapping)->offset);
    return status;
}

int extent_find(struct client *client, uint64_t buffer, uint64_t offset, uint64_t length,
                struct extent *extent, struct error *error)
{
    int status = object_find(client, buffer, KIND_BUFFER, &extent->buffer, error);

    if (status < 0)
        return status;
    if (!range_fits(offset, length, extent->buffer->size))
        return refuse(error, EINVAL,
                      "%" PRIu64 " bytes at offset %" PRIu64 " lie outside the buffer of %" PRIu64
                      " bytes",
                      length, offset, extent->buffer->size);
    extent->offset = offset;
    extent->length = length;
    return 0;
}

static void release_buffer(struct object *object)
{
    struct buffer *buffer = (struct buffer *)object;

    while (!list_is_empty(&buffer->mappings))
        list_shift(&buffer->mappings);
    mapping_release(buffer->whole);
    descriptor_release(buffer->file);
}

static void describe_buffer(const struct object *object, struct description *description)
{
    const struct buffer *buffer = (const struct buffer *)object;

    detail_number(description, "size", buffer->size);
    if (buffer->holds_rings)
        detail_text(description, "holds", "rings");
}

static const struct object_class buffer_class = {
    .kind = KIND_BUFFER,
    .resource = RESOURCE_BUFFERS,
    .size = sizeof(struct buffer),
    .release = release_buffer,
    .describe = describe_buffer,
};

/* Seals are asked for first: that call never reaches a file system, where the others could block.
 */
static int check_memfd(int fd, uint64_t *size, struct error *error)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs file_system;
    struct stat status;

    if (seals < 0)
        return refuse(error, EINVAL,
                      "a buffer must be a sealed memfd; this descriptor is no memfd");
    if ((seals & REQUIRED_SEALS) != REQUIRED_SEALS)
        return refuse(error, EINVAL, "the memfd must be sealed with F_SEAL_SHRINK and F_SEAL_GROW");
    if ((seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) ||
        (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDWR)
        return refuse(error, EINVAL, "the memfd must be writable");
    if (fstatfs(fd, &file_system) < 0 || file_system.f_type != TMPFS_MAGIC)
        return refuse(error, EINVAL, "the memfd must not use huge pages");
    if (fstat(fd, &status) < 0 || status.st_size <= 0)
        return refuse(error, EINVAL, "the memfd is empty");
    *size = status.st_size;
    return 0;
}

int buffer_new(struct client *client, struct descriptor **file, struct buffer **result,
               struct error *error)
{
    struct buffer *buffer;
    uint64_t size = 0;
    int status;

    if (!*file)
        return refuse(error, EBADF, "the request needs a descriptor: a sealed memfd");
    status = check_memfd((*file)->fd, &size, error);
    if (status < 0 || (status = object_new(&buffer_class, &client->root, &buffer, error)) < 0)
        return status;
    buffer->size = size;
    buffer->file = *file;
    *file = NULL;
    list_init(&buffer->mappings);
    if (size <= MEMORY_WINDOW_SIZE)
        status = share_window(&(struct extent){buffer, 0, size}, &buffer->whole, error);
    if (status < 0)
        object_free(&buffer->object);
    else
        *result = buffer;
    return status;
}
