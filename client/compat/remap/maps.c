#include "client/compat/remap/maps.h"

#include "client/compat/remap/system.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/ioctl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

/* The PROCMAP_QUERY request of Linux 6.11, which older headers lack. */
struct query {
    uint64_t size, query_flags, address;
    uint64_t start, end, flags, page_size, offset, inode;
    uint32_t major, minor, name_size, build_id_size;
    uint64_t name, build_id;
};

#define QUERY_REQUEST _IOWR('f', 17, struct query)

enum {
    QUERY_READABLE = 0x01,
    QUERY_WRITABLE = 0x02,
    QUERY_EXECUTABLE = 0x04,
    QUERY_SHARED = 0x08,
    QUERY_COVERING_OR_NEXT = 0x10,
};

#define SLOW_LINES 256
/* Walks near the start of the list say little, so only a run of quick ones changes the verdict. */
#define QUICK_WALKS 1024

static unsigned quick_walks_wanted;

struct reader {
    int fd;
    bool as_text; /* without that request, the list can only be read from its start */
    int error;
    size_t position, filled, skipped_lines;
    char buffer[PATH_MAX];
};

static int query_next(struct reader *reader, uint64_t from, struct mapping *mapping)
{
    struct query query = {
        .size = sizeof(query),
        .query_flags = QUERY_COVERING_OR_NEXT,
        .address = from,
        .name = (uintptr_t)reader->buffer,
        .name_size = sizeof(reader->buffer),
    };
    long result;

    /* Valgrind does not know that the request writes here. */
    for (size_t i = 0; i < sizeof(mapping->name); i++)
        reader->buffer[i] = '\0';
    result = system_call(SYS_ioctl, reader->fd, QUERY_REQUEST, &query);
    if (result < 0)
        return result == -ENOENT ? 0 : (int)result;

    *mapping = (struct mapping){
        .start = query.start,
        .end = query.end,
        .offset = query.offset,
        .device = makedev(query.major, query.minor),
        .inode = query.inode,
        .protection = (query.flags & QUERY_READABLE ? PROT_READ : 0) |
                      (query.flags & QUERY_WRITABLE ? PROT_WRITE : 0) |
                      (query.flags & QUERY_EXECUTABLE ? PROT_EXEC : 0),
        .shared = query.flags & QUERY_SHARED,
    };
    for (size_t i = 0; i < MIN(query.name_size, sizeof(mapping->name) - 1); i++)
        mapping->name[i] = reader->buffer[i];
    return 1;
}

static bool refill(struct reader *reader)
{
    long count = system_call(SYS_read, reader->fd, reader->buffer, sizeof(reader->buffer));

    if (count < 0)
        reader->error = (int)count;
    reader->position = 0;
    reader->filled = MAX(count, 0);
    return count > 0;
}

/* The end of the text, and an error, read as the end of a line. */
static inline char read_character(struct reader *reader)
{
    if (reader->position == reader->filled && !refill(reader))
        return '\n';
    return reader->buffer[reader->position++];
}

/* Also takes the separator that follows the number. */
static uint64_t read_number(struct reader *reader, unsigned base)
{
    for (uint64_t value = 0;;) {
        char character = read_character(reader);

        if (character >= '0' && character <= '9')
            value = value * base + (character - '0');
        else if (character >= 'a' && character <= 'f')
            value = value * base + (character - 'a' + 10);
        else
            return value;
    }
}

/* Reads "rw-p 00001000 fe:01 1234    /name", which follows the addresses. */
static void read_details(struct reader *reader, struct mapping *mapping)
{
    size_t length = 0;
    uint64_t major_number;

    mapping->protection = read_character(reader) == 'r' ? PROT_READ : 0;
    mapping->protection |= read_character(reader) == 'w' ? PROT_WRITE : 0;
    mapping->protection |= read_character(reader) == 'x' ? PROT_EXEC : 0;
    mapping->shared = read_character(reader) == 's';
    read_character(reader);
    mapping->offset = read_number(reader, 16);
    major_number = read_number(reader, 16);
    mapping->device = makedev(major_number, read_number(reader, 16));
    mapping->inode = read_number(reader, 10);

    for (char character; (character = read_character(reader)) != '\n';)
        if ((length > 0 || character != ' ') && length < sizeof(mapping->name) - 1)
            mapping->name[length++] = character;
    mapping->name[length] = '\0';
}

static int read_next(struct reader *reader, uint64_t from, struct mapping *mapping)
{
    for (;;) {
        mapping->start = read_number(reader, 16);
        mapping->end = read_number(reader, 16);
        if (mapping->end == 0)
            return reader->error;
        if (mapping->end > from)
            break;
        reader->skipped_lines++;
        while (read_character(reader) != '\n')
            continue;
    }
    read_details(reader, mapping);
    return reader->error ? reader->error : 1;
}

/* Finds the first mapping that ends after `from`. Returns 1, 0 for none, or a negative errno. */
static int find_next(struct reader *reader, uint64_t from, struct mapping *mapping)
{
    if (!reader->as_text) {
        int result = query_next(reader, from, mapping);

        if (result >= 0)
            return result;
        reader->as_text = true;
    }
    return read_next(reader, from, mapping);
}

int maps_walk(uint64_t from, uint64_t to, int (*visit)(const struct mapping *, void *context),
              void *context)
{
    struct mapping mapping;
    struct reader reader;
    int result = 0;

    /* /proc/self shows no mappings once the main thread has exited. */
    reader.fd = system_call(SYS_openat, AT_FDCWD, "/proc/thread-self/maps", O_RDONLY | O_CLOEXEC);
    if (reader.fd < 0)
        return reader.fd;
    reader.as_text = false;
    reader.error = 0;
    reader.position = reader.filled = reader.skipped_lines = 0;

    for (; from < to && result == 0; from = mapping.end) {
        result = find_next(&reader, from, &mapping);
        if (result <= 0)
            break;
        mapping.whole_start = mapping.start;
        if (mapping.start < from) {
            mapping.offset += from - mapping.start;
            mapping.start = from;
        }
        result = mapping.start < to ? visit(&mapping, context) : 0;
    }
    system_call(SYS_close, reader.fd);

    if (reader.skipped_lines >= SLOW_LINES)
        quick_walks_wanted = QUICK_WALKS;
    else if (quick_walks_wanted > 0)
        quick_walks_wanted--;
    return result;
}

bool maps_are_slow(void)
{
    return quick_walks_wanted > 0;
}

static bool is_mapped_file(int directory, const char *path, const struct mapping *mapping)
{
    struct stat status = {0};

    return system_call(SYS_newfstatat, directory, path, &status, AT_EMPTY_PATH) == 0 &&
           S_ISREG(status.st_mode) && status.st_dev == mapping->device &&
           status.st_ino == mapping->inode;
}

static int access_mode(const struct mapping *mapping)
{
    return mapping->protection & PROT_WRITE ? O_RDWR : O_RDONLY;
}

/* Another thread may have changed what the name or number stood for. */
static int keep_if_mapped_file(long fd, const struct mapping *mapping)
{
    fd = system_avoid_standard_streams(fd);
    if (fd < 0)
        return fd == -EMFILE ? -EMFILE : -ENOENT;
    if (is_mapped_file((int)fd, "", mapping))
        return (int)fd;
    system_call(SYS_close, fd);
    return -ENOENT;
}

static int open_path(int directory, const char *path, const struct mapping *mapping)
{
    int flags = access_mode(mapping) | O_CLOEXEC | O_NOCTTY | O_NONBLOCK;

    if (!is_mapped_file(directory, path, mapping))
        return -ENOENT;
    return keep_if_mapped_file(system_call(SYS_openat, directory, path, flags), mapping);
}

/* A descriptor that was passed or inherited may allow more than the file's mode does. */
static int open_descriptor(int directory, const char *name, const struct mapping *mapping)
{
    int theirs = (int)strtol(name, NULL, 10), fd;
    long mode;

    if (name[0] == '.' || !is_mapped_file(theirs, "", mapping))
        return -ENOENT;
    fd = open_path(directory, name, mapping);
    mode = system_call(SYS_fcntl, theirs, F_GETFL) & (O_ACCMODE | O_PATH);
    if (fd != -ENOENT || (mode != O_RDWR && mode != access_mode(mapping)))
        return fd;
    return keep_if_mapped_file(system_call(SYS_fcntl, theirs, F_DUPFD_CLOEXEC, 0), mapping);
}

static int search_descriptors(const struct mapping *mapping)
{
    _Alignas(struct dirent64) char entries[2048] = {0};
    int directory =
        (int)system_call(SYS_openat, AT_FDCWD, "/proc/thread-self/fd", O_DIRECTORY | O_CLOEXEC);
    int fd = -ENOENT;
    long size;

    if (directory < 0)
        return keep_if_mapped_file(directory, mapping);
    while (fd == -ENOENT &&
           (size = system_call(SYS_getdents64, directory, entries, sizeof(entries))) > 0)
        for (long at = 0; at < size && fd == -ENOENT;
             at += ((struct dirent64 *)&entries[at])->d_reclen)
            fd = open_descriptor(directory, &entries[at + offsetof(struct dirent64, d_name)],
                                 mapping);
    system_call(SYS_close, directory);
    return fd;
}

int maps_open_file(const struct mapping *mapping, uint64_t *size)
{
    struct statfs filesystem = {0};
    struct stat status = {0};
    char link[64];
    int fd;

    /* Following this link takes CAP_CHECKPOINT_RESTORE. */
    snprintf(link, sizeof(link), "/proc/self/map_files/%" PRIx64 "-%" PRIx64, mapping->whole_start,
             mapping->end);
    fd = open_path(AT_FDCWD, link, mapping);
    if (fd == -ENOENT)
        fd = open_path(AT_FDCWD, mapping->name, mapping);
    if (fd == -ENOENT)
        fd = search_descriptors(mapping);
    if (fd < 0)
        return fd;

    /* The kernel does not let a device pin, for writing, pages that go back to a disk. */
    system_call(SYS_fstatfs, fd, &filesystem);
    if (filesystem.f_type != TMPFS_MAGIC && filesystem.f_type != HUGETLBFS_MAGIC) {
        system_call(SYS_close, fd);
        return -EMEDIUMTYPE;
    }
    system_call(SYS_fstat, fd, &status);
    *size = status.st_size;
    return fd;
}
