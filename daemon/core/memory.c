#include "daemon/core/memory.h"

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
    job_queue_submit(&mapping->account->jobs, &mapping->job);
}

static int refuse_mapping(uint64_t length, struct error *error)
{
    return refuse(error, errno, "the daemon could not map %" PRIu64 " bytes of a buffer: %m",
                  length);
}

/* Addresses that leave `remainder` when divided by `modulus`, a power of two. */
struct placement {
    uint64_t modulus, remainder;
};

static char *reserve(uint64_t length, struct placement placement)
{
    uint64_t slack = placement.modulus - memory_page_size(), skipped;
    char *start =
        mmap(NULL, length + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (start == MAP_FAILED)
        return start;
    skipped = (placement.remainder - (uintptr_t)start) & slack;
    if (skipped)
        munmap(start, skipped);
    if (skipped < slack)
        munmap(start + skipped + length, slack - skipped);
    return start + skipped;
}

/* Reserves `length` bytes of address space, in which `pieces` extents will be mapped. */
static int mapping_new(struct client *client, uint64_t length, size_t pieces,
                       struct placement placement, struct mapping **result, struct error *error)
{
    struct mapping *mapping = malloc(sizeof(*mapping));
    /* The gap that its placement leaves may be of no use to the next one. */
    size_t charge = pieces + (length + placement.modulus - memory_page_size()) / BYTES_PER_MAPPING;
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
        .address = reserve(length, placement),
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
    uint64_t page_size = extent->buffer->page_size;
    uint64_t start = align_down(extent->offset, MAX(alignment, page_size));
    uint64_t end = MIN(align_up(extent->offset + extent->length, MAX(alignment, page_size)),
                       align_up(extent->buffer->size, page_size));

    return (struct extent){extent->buffer, start, end - start};
}

/* `placement` is that of the first extent's first byte. */
static int map_pages(const struct extent *extents, size_t count, uint64_t alignment,
                     struct placement placement, struct mapping **result, struct error *error)
{
    struct mapping *mapping = NULL;
    uint64_t length = 0, placed = 0;
    int status;

    placement.remainder -= extents->offset - round_out(extents, alignment).offset;
    for (size_t i = 0; i < count; i++) {
        uint64_t page_size = extents[i].buffer->page_size;

        if ((placement.remainder + length) % page_size)
            return refuse(error, EINVAL,
                          "extent %zu and its iova must have the same offset in their huge pages",
                          i);
        placement.modulus = MAX(placement.modulus, page_size);
        length += round_out(&extents[i], alignment).length;
    }
    status = mapping_new(extents->buffer->object.client, length, count, placement, &mapping, error);
    if (!mapping)
        return status;
    for (size_t i = 0; i < count; i++) {
        struct extent pages = round_out(&extents[i], alignment);

        if (mmap(mapping->address + placed, pages.length,
                 pages.buffer->read_only ? PROT_READ : PROT_READ | PROT_WRITE,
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

static int share_mapping(const struct extent *extent, struct placement placement,
                         struct mapping **result, struct error *error)
{
    struct list *known = &extent->buffer->mappings;
    struct extent chunks = round_out(extent, MAPPING_CHUNK_SIZE);
    uint64_t start = placement.remainder - (extent->offset - chunks.offset);
    unsigned searched = 0;
    int status;

    list_for_each (mapping, known, struct mapping, link) {
        if (++searched > MAX_MAPPINGS_SEARCHED)
            break;
        /* A larger one would do, but a byte could then keep gigabytes mapped. */
        if (mapping->offset == chunks.offset && mapping->length == chunks.length &&
            ((uintptr_t)mapping->address - start) % placement.modulus == 0) {
            list_remove(&mapping->link);
            list_prepend(known, &mapping->link);
            mapping->references++;
            *result = mapping;
            return 0;
        }
    }
    /* So that it also suits the longer regions that the client may register in these chunks. */
    while (placement.modulus > memory_page_size() && placement.modulus < chunks.length)
        placement.modulus *= 2;
    status = map_pages(extent, 1, MAPPING_CHUNK_SIZE, placement, result, error);
    if (status == 0)
        list_prepend(known, &(*result)->link);
    return status;
}

static int check_joints(const struct extent *extents, size_t count, struct error *error)
{
    for (size_t i = 1; i < count; i++)
        if ((extents[i - 1].offset + extents[i - 1].length) % extents[i - 1].buffer->page_size ||
            extents[i].offset % extents[i].buffer->page_size)
            return refuse(error, EINVAL, "extents %zu and %zu do not meet at page boundaries",
                          i - 1, i);
    return 0;
}

int memory_map_as(const struct extent *extents, size_t count, uint64_t iova, uint64_t modulus,
                  struct mapping **mapping, void **address, struct error *error)
{
    struct placement placement = {modulus, iova};
    int status = check_joints(extents, count, error);

    if (status < 0)
        return status;
    if (count == 1 && !extents->buffer->pin_only)
        status = share_mapping(extents, placement, mapping, error);
    else
        status = map_pages(extents, count, memory_page_size(), placement, mapping, error);
    if (status == 0)
        *address = (*mapping)->address + (extents->offset - (*mapping)->offset);
    return status;
}

int memory_map(const struct extent *extents, size_t count, struct mapping **mapping, void **address,
               struct error *error)
{
    return memory_map_as(extents, count, extents->offset, memory_page_size(), mapping, address,
                         error);
}

int extent_find_to_pin(struct client *client, uint64_t buffer, uint64_t offset, uint64_t length,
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

int extent_find(struct client *client, uint64_t buffer, uint64_t offset, uint64_t length,
                struct extent *extent, struct error *error)
{
    int status = extent_find_to_pin(client, buffer, offset, length, extent, error);

    if (status == 0 && extent->buffer->pin_only)
        return refuse(error, EINVAL,
                      "a buffer from share_file serves only for regions of host devices");
    return status;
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
    .size = sizeof(struct buffer),
    .release = release_buffer,
    .describe = describe_buffer,
};

static int check_seals(int fd, int seals, struct error *error)
{
    struct statfs file_system;

    if ((seals & REQUIRED_SEALS) != REQUIRED_SEALS)
        return refuse(error, EINVAL, "the memfd must be sealed with F_SEAL_SHRINK and F_SEAL_GROW");
    if ((seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) ||
        (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDWR)
        return refuse(error, EINVAL, "the memfd must be writable");
    if (fstatfs(fd, &file_system) < 0 || file_system.f_type != TMPFS_MAGIC)
        return refuse(error, EINVAL, "the memfd must not use huge pages");
    return 0;
}

/*
 * Seals are asked for first: that call never reaches a file system, where the others could block,
 * and only tmpfs and hugetlbfs answer it.
 */
static int check_file(int fd, bool pin_only, struct stat *status, struct error *error)
{
    int seals = fcntl(fd, F_GET_SEALS);

    if (seals < 0)
        return refuse(error, EINVAL, "%s",
                      pin_only ? "the file must be on tmpfs or hugetlbfs"
                               : "a buffer must be a sealed memfd; this descriptor is no memfd");
    if (!pin_only && check_seals(fd, seals, error) < 0)
        return -EINVAL;
    if (fstat(fd, status) < 0 || status->st_size <= 0)
        return refuse(error, EINVAL, "the %s is empty", pin_only ? "file" : "memfd");
    return 0;
}

static uint64_t page_size_of(int fd)
{
    struct statfs file_system;

    return fstatfs(fd, &file_system) == 0 ? (uint64_t)file_system.f_bsize : memory_page_size();
}

int buffer_new(struct client *client, struct descriptor **file, bool pin_only,
               struct buffer **result, struct error *error)
{
    struct stat file_status = {0};
    struct buffer *buffer;
    int status;

    if (!*file)
        return refuse(error, EBADF, "the request needs a descriptor: a %s",
                      pin_only ? "file in memory" : "sealed memfd");
    status = check_file((*file)->fd, pin_only, &file_status, error);
    if (status < 0 || (status = object_new(&buffer_class, client->root, &buffer, error)) < 0)
        return status;
    buffer->file = *file;
    *file = NULL;
    buffer->size = file_status.st_size;
    buffer->page_size = page_size_of(buffer->file->fd);
    buffer->pin_only = pin_only;
    buffer->read_only = (fcntl(buffer->file->fd, F_GETFL) & O_ACCMODE) == O_RDONLY;
    list_init(&buffer->mappings);
    if (!pin_only && buffer->size <= MAPPING_CHUNK_SIZE)
        status = share_mapping(&(struct extent){buffer, 0, buffer->size},
                               (struct placement){memory_page_size(), 0}, &buffer->whole, error);
    if (status < 0)
        object_free(&buffer->object);
    else
        *result = buffer;
    return status;
}
