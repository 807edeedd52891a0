#include "daemon/memory/address_space.h"

#include "proto/macros.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

/* Below this, the file is faster than a check of the file and a call by process id. */
#define BULK_BYTES 16384

/*
 * The name proves nothing, since a client can mount any file anywhere, and writing to another file
 * of /proc would lend it the daemon's rights. Only this one is writable and seeks past 2^63.
 */
int address_space_check_file(int fd, struct error *error)
{
    struct statfs file_system;
    struct stat status;

    if (fstatfs(fd, &file_system) < 0 || file_system.f_type != PROC_SUPER_MAGIC ||
        fstat(fd, &status) < 0 || status.st_mode != (S_IFREG | S_IRUSR | S_IWUSR) ||
        (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDWR || lseek(fd, INT64_MIN, SEEK_SET) != INT64_MIN)
        return refuse(error, EINVAL,
                      "the descriptor must be /proc/self/mem, open for reading and writing");
    return 0;
}

bool address_space_is_of(int fd, pid_t pid)
{
    char link[32], prefix[32], name[32];
    int length = snprintf(prefix, sizeof(prefix), "/proc/%d/", pid);

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    return readlink(link, name, sizeof(name)) > length && memcmp(name, prefix, length) == 0;
}

static off_t offset_of(const char *address)
{
    return (off_t)(uintptr_t)address;
}

/* The file gives 0 once its address space is gone, and then the id may be another's. */
static bool can_use_pid(const struct address_space *space, const char *address, size_t length)
{
    char byte;

    return space->pid && length >= BULK_BYTES &&
           pread(space->fd, &byte, 1, offset_of(address)) == 1;
}

static size_t rest_of_page(const char *address, size_t length)
{
    return MIN(length, getpagesize() - (uintptr_t)address % getpagesize());
}

enum access_status address_space_read(const struct address_space *space, const char *address,
                                      void *bytes, size_t length)
{
    struct iovec local = {bytes, length}, remote = {(void *)address, length};
    enum access_status status = ACCESS_DONE;

    if (can_use_pid(space, address, length) &&
        process_vm_readv(space->pid, &local, 1, &remote, 1, 0) == (ssize_t)length)
        return ACCESS_DONE;
    for (size_t done = 0; done < length;) {
        ssize_t count =
            pread(space->fd, (char *)bytes + done, length - done, offset_of(address + done));

        if (count == 0)
            return ACCESS_EXITED;
        if (count < 0) {
            status = ACCESS_UNMAPPED;
            count = (ssize_t)rest_of_page(address + done, length - done);
            memset((char *)bytes + done, 0, count);
        }
        done += count;
    }
    return status;
}

/* The kernel takes the parts of a vector one after the other, and lets go of each page between. */
enum access_status address_space_write(const struct address_space *space, char *address,
                                       const void *bytes, size_t length, size_t tail)
{
    struct iovec local = {(void *)bytes, length};
    struct iovec remote[] = {{address, length - tail}, {address + length - tail, tail}};
    enum access_status status = ACCESS_DONE;

    if (can_use_pid(space, address, length) &&
        process_vm_writev(space->pid, &local, 1, remote, 2, 0) == (ssize_t)length)
        return ACCESS_DONE;
    for (size_t done = 0; done < length;) {
        size_t last = MIN(tail, length - done);
        struct iovec parts[] = {{(char *)bytes + done, length - done - last},
                                {(char *)bytes + length - last, last}};
        bool has_body = parts[0].iov_len > 0;
        ssize_t count =
            pwritev(space->fd, parts + !has_body, 1 + has_body, offset_of(address + done));

        if (count == 0)
            return ACCESS_EXITED;
        if (count < 0) {
            status = ACCESS_UNMAPPED;
            count = (ssize_t)rest_of_page(address + done, length - done);
        }
        done += count;
    }
    return status;
}
