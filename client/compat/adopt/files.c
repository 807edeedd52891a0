#include "client/compat/adopt/files.h"

#include "client/compat/adopt/system.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/vfs.h>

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

int files_open(const struct mapping *mapping, uint64_t *size)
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
