#include "client/compat/adopt/kinds.h"

#include "client/compat/adopt/discard.h"
#include "client/compat/adopt/store.h"
#include "client/compat/adopt/system.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

int kinds_refuse(struct adopt_error *error, int code, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(error->message, sizeof(error->message), format, arguments);
    va_end(arguments);
    return code;
}

static bool is_named(const struct mapping *mapping, const char *prefix)
{
    return strncmp(mapping->name, prefix, strlen(prefix)) == 0;
}

/*
 * MADV_COLD is a harmless hint that the kernel refuses for hugetlb, raw device and locked memory.
 * msync() tells the last apart, and an empty range shows whether the kernel knows the hint.
 */
static bool is_unpageable(uint64_t address)
{
    return system_call(SYS_madvise, address, page_size, MADV_COLD) == -EINVAL &&
           system_call(SYS_msync, address, page_size, MS_INVALIDATE) != -EBUSY &&
           system_call(SYS_madvise, address, 0, MADV_COLD) == 0;
}

#define USE_PRIVATE                                                                                \
    "register private memory (malloc, MAP_PRIVATE) and copy, or use libverbsd's buffers"

/* What a mapping is and the way around it, or NULL if it is ordinary private memory. */
static const char *obstacle(const struct mapping *mapping)
{
    if (is_named(mapping, "/SYSV"))
        return "System V shared memory, which other processes would stop seeing; " USE_PRIVATE;
    if (is_named(mapping, "/dev/zero") || is_named(mapping, "[anon_shmem:"))
        return mapping->shared ? "shared anonymous memory, which other processes would stop "
                                 "seeing; map it with MAP_PRIVATE, or use libverbsd's buffers"
                               : NULL;
    if (is_named(mapping, "[v") || is_named(mapping, "anon_inode:") ||
        (is_named(mapping, "/dev/") && !is_named(mapping, "/dev/shm/") &&
         !is_named(mapping, "/dev/hugepages/")))
        return "device or kernel memory, which cannot be moved; " USE_PRIVATE;
    if (is_named(mapping, "/anon_hugepage") || (mapping->inode && is_unpageable(mapping->start)))
        return "in huge pages (hugetlb) or a device; map ordinary pages, without MAP_HUGETLB or "
               "hugetlbfs, or use libverbsd's buffers";
    if (mapping->shared)
        return "a shared mapping of a file, which would stop following the file; " USE_PRIVATE;
    return NULL;
}

int kinds_check_rights(const struct mapping *mapping, bool writable, struct adopt_error *error)
{
    if (!(mapping->protection & PROT_READ))
        return kinds_refuse(error, -EFAULT,
                            "memory at %#" PRIx64 " is not readable; mprotect it first or, if it "
                            "is GPU memory, register host memory and copy",
                            mapping->start);
    if (writable && !(mapping->protection & PROT_WRITE))
        return kinds_refuse(error, -EFAULT,
                            "memory at %#" PRIx64 " is read-only; register it without write, "
                            "atomic or window-bind access",
                            mapping->start);
    return 0;
}

int kinds_check_movable(const struct mapping *mapping, struct adopt_error *error)
{
    const char *reason = store_backs(mapping) ? NULL : obstacle(mapping);

    if (reason)
        return kinds_refuse(error, -EOPNOTSUPP, "memory at %#" PRIx64 " is %s", mapping->start,
                            reason);
    return 0;
}

int kinds_explain_file(const struct mapping *mapping, int code, struct adopt_error *error)
{
    if (code != -ENOENT && code != -EMEDIUMTYPE)
        return kinds_explain(code, error);
    return kinds_refuse(error, -EOPNOTSUPP, "memory at %#" PRIx64 " is shared, %s", mapping->start,
                        code == -ENOENT
                            ? "and no descriptor or path leads to a file behind it; map a memfd "
                              "and keep it open until it is registered, or use MAP_PRIVATE"
                            : "from a file that is not in memory; use a memfd, /dev/shm or "
                              "hugetlbfs, or register private memory and copy");
}

int kinds_explain(int code, struct adopt_error *error)
{
    switch (code) {
    case -EFAULT:
    case -EHWPOISON:
        return kinds_refuse(error, -EFAULT,
                            "part of the range cannot be read; a mapped file may be shorter than "
                            "its mapping");
    case -ENOENT:
        return kinds_refuse(
            error, code,
            "sharing memory with verbsd needs the /proc of this PID namespace; mount it");
    case -EFBIG:
        return kinds_refuse(error, code,
                            "sharing memory with verbsd needs a huge sparse file; lift the file "
                            "size limit (ulimit -f unlimited)");
    case -EBADF:
        return kinds_refuse(error, code,
                            "the program closed the descriptor that holds its registered memory; "
                            "close unknown descriptors before the first registration");
    case -ENOTSUP:
        return kinds_refuse(error, code,
                            "threads that pthread_create did not start can be paused only by "
                            "ptrace, which is denied; allow it, or register before they start");
    case -ENOLCK:
        return kinds_refuse(
            error, -ENOMEM,
            "registered memory exceeds ulimit -l and userfaultfd is unavailable, so "
            "MADV_DONTNEED would not zero it; raise the limit, or set " DISCARD_WAIVER
            "=1 if the program discards no registered memory (jemalloc does)");
    case -EBUSY:
        return kinds_refuse(error, code,
                            "a thread did not pause within 10 seconds, so its memory cannot move; "
                            "try again once it has left its system call");
    case -EAGAIN:
        return kinds_refuse(error, code,
                            "pausing the other threads takes one more process; raise the limit "
                            "(ulimit -u, pids.max)");
    case -ENOMEM:
        return kinds_refuse(error, code,
                            "out of memory or of mappings; register fewer, larger regions, or "
                            "raise vm.max_map_count");
    default:
        return kinds_refuse(error, code, "cannot share the memory with verbsd: %s",
                            strerror(-code));
    }
}
