#include "client/lib/buffer.h"

#include "client/lib/object.h"
#include "client/lib/shared.h"

#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>
#include <verbsd_private.h>

struct mapping {
    char *address;
    size_t size;
    uint64_t id;
    const struct verbsd *connection; /* only compared */
};

static void *mappings; /* a tsearch() tree, under the process's lock */

/* Ranges that overlap are equal, so one byte finds its mapping. */
static int compare_mappings(const void *left, const void *right)
{
    const struct mapping *first = left, *second = right;
    uintptr_t first_start = (uintptr_t)first->address, second_start = (uintptr_t)second->address;

    if (first_start < second_start)
        return second_start - first_start < first->size ? 0 : -1;
    return first_start - second_start < second->size ? 0 : 1;
}

/* Needs the process's lock. */
static struct mapping *find_mapping(void *address)
{
    struct mapping key = {.address = address, .size = 1};
    struct mapping **found = tfind(&key, &mappings, compare_mappings);

    return found ? *found : NULL;
}

static bool add_mapping(const struct mapping *mapping)
{
    struct mapping *copy = malloc(sizeof(*copy)), **found;
    bool added;

    if (!copy)
        return false;
    *copy = *mapping;
    process_lock();
    /* An overlap is a buffer that the program unmapped itself. */
    while ((found = tsearch(copy, &mappings, compare_mappings)) && *found != copy) {
        struct mapping *outdated = *found;

        tdelete(outdated, &mappings, compare_mappings);
        free(outdated);
    }
    added = found != NULL;
    process_unlock();
    if (!added)
        free(copy);
    return added;
}

static void unmap(verbsd_buffer buffer)
{
    struct mapping *mapping;

    process_lock();
    mapping = find_mapping(buffer.addr);
    if (mapping && mapping->id == buffer.id)
        tdelete(mapping, &mappings, compare_mappings);
    else
        mapping = NULL;
    process_unlock();
    if (mapping)
        munmap(mapping->address, mapping->size);
    free(mapping);
}

int buffer_find_extent(struct verbsd *connection, void *address, size_t length,
                       struct verbsd_extent *extent)
{
    const struct mapping *found;
    struct mapping mapping = {0};

    process_lock();
    found = find_mapping(address);
    if (found)
        mapping = *found;
    process_unlock();

    if (mapping.connection != connection)
        return fail(EINVAL, "%p is in no buffer that verbsd_alloc_buffer() gave this connection",
                    address);
    *extent = (struct verbsd_extent){mapping.id, (char *)address - mapping.address, length};
    if (!range_fits(extent->offset, length, mapping.size))
        return fail(EINVAL, "%zu bytes at offset %zu end outside their buffer of %zu bytes", length,
                    (size_t)extent->offset, mapping.size);
    return 0;
}

static int share(struct verbsd *connection, Verbsd__Request request, int fd, verbsd_buffer *buffer)
{
    struct call call = {.object = object_new(KIND_BUFFER, 0),
                        .has_descriptor = true,
                        .descriptor = fd,
                        .output = buffer};

    return object_create(connection, &call, &request, NULL);
}

int verbsd_share_buffer(struct verbsd *connection, int fd, verbsd_buffer *buffer)
{
    return share(connection, (Verbsd__Request)REQUEST(SHARE_BUFFER, share_buffer, EMPTY()), fd,
                 buffer);
}

int verbsd_share_file(struct verbsd *connection, int fd, verbsd_buffer *buffer)
{
    return share(connection, (Verbsd__Request)REQUEST(SHARE_FILE, share_file, EMPTY()), fd, buffer);
}

/* The kernel does not refuse shared memory that cannot fit; it kills for it. */
static int check_size(size_t size)
{
    struct sysinfo system;

    if (!size)
        return fail(EINVAL, "a buffer cannot be empty");
    if (!sysinfo(&system) && size / system.mem_unit > system.totalram + system.totalswap)
        return fail(ENOMEM, "a buffer of %zu bytes is larger than this machine's memory", size);
    return 0;
}

int verbsd_alloc_buffer(struct verbsd *connection, size_t size, verbsd_buffer *buffer)
{
    verbsd_buffer made;
    void *address;
    int fd, error = connection_check(connection);

    if (!error)
        error = check_size(size);
    if (error)
        return error;
    fd = shared_memory_create("verbsd-buffer", size, &address);
    if (fd < 0)
        return fd;
    error = shared_memory_populate(address, size);
    if (!error)
        error = verbsd_share_buffer(connection, fd, &made);
    close(fd);
    if (!error && !add_mapping(&(struct mapping){address, size, made.id, connection})) {
        verbsd_destroy(connection, made.id, 0, NULL);
        error = fail_no_memory();
    }
    if (error) {
        munmap(address, size);
        return error;
    }
    *buffer = (verbsd_buffer){made.id, address};
    return 0;
}

int verbsd_free_buffer(struct verbsd *connection, verbsd_buffer buffer)
{
    int result = connection ? verbsd_destroy(connection, buffer.id, 0, NULL) : 0;

    if (result < 0 && result != -ENOTCONN)
        return result;
    unmap(buffer);
    return 0;
}
