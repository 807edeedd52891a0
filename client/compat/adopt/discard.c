#include "client/compat/adopt/discard.h"

#include "client/compat/adopt/filter.h"
#include "client/compat/adopt/store.h"
#include "client/compat/adopt/system.h"

#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

static _Atomic int reports = -1;
static struct stat reports_status;

/*
 * Only the kernel knows how much is locked already and whether the limit binds this process, so it
 * is asked to lock that much address space.
 */
bool discard_can_lock(uint64_t length)
{
    struct rlimit limit = {0};
    long probe;

    system_call(SYS_prlimit64, 0, RLIMIT_MEMLOCK, NULL, &limit);
    if (limit.rlim_cur >= STORE_MAX_LENGTH)
        return true;
    length += limit.rlim_cur / 2;
    probe = system_call(SYS_mmap, 0, length, PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_LOCKED, -1, 0);
    if (probe >= 0)
        system_call(SYS_munmap, probe, length);
    return probe >= 0;
}

static bool lock(uint64_t address, uint64_t length)
{
    static bool unknown_call; /* Valgrind warns at each attempt */
    long result = unknown_call ? -ENOSYS : system_call(SYS_mlock2, address, length, MLOCK_ONFAULT);

    unknown_call = result == -ENOSYS;
    return (unknown_call ? system_call(SYS_mlock, address, length) : result) == 0;
}

bool discard_guard(uint64_t address, uint64_t length)
{
    return (discard_can_lock(length) && lock(address, length)) || discard_watch(address, length) ||
           lock(address, length);
}

static bool reports_are_open(void)
{
    struct stat status = {0};

    return reports >= 0 && system_call(SYS_fstat, reports, &status) == 0 &&
           status.st_dev == reports_status.st_dev && status.st_ino == reports_status.st_ino;
}

/* No page is ever write-protected, so this mode reports no faults. */
bool discard_watch(uint64_t address, uint64_t length)
{
    struct uffdio_register request = {.range = {address, length}, .mode = UFFDIO_REGISTER_MODE_WP};

    return reports_are_open() && system_call(SYS_ioctl, reports, UFFDIO_REGISTER, &request) == 0;
}

void discard_unwatch(uint64_t address, uint64_t length)
{
    struct uffdio_range range = {address, length};

    if (reports_are_open())
        system_call(SYS_ioctl, reports, UFFDIO_UNREGISTER, &range);
}

/* Any user may have this kind. Unless mremap() is reported, it ends the watch on what it moves. */
bool discard_open_reports(void)
{
    struct uffdio_api api = {.api = UFFD_API,
                             .features = UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP |
                                         UFFD_FEATURE_WP_HUGETLBFS_SHMEM};
    long fd;

    if (!filter_tolerates_userfaultfd())
        return false;
    fd = system_avoid_standard_streams(
        system_call(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY));
    if (fd < 0)
        return false;
    if (system_call(SYS_ioctl, fd, UFFDIO_API, &api) < 0) {
        system_call(SYS_close, fd);
        return false;
    }
    system_call(SYS_fstat, fd, &reports_status);
    reports = (int)fd;
    return true;
}

void discard_close_reports(void)
{
    if (reports_are_open())
        system_call(SYS_close, reports);
    reports = -1;
}

bool discard_await_report(void)
{
    struct pollfd wanted = {.fd = reports, .events = POLLIN};

    while (reports_are_open())
        if (system_call(SYS_ppoll, &wanted, 1, NULL, NULL) > 0)
            return true;
    return false;
}

static int zero_mapping(const struct mapping *mapping, void *context)
{
    const uint64_t *end = context;
    uint64_t length = MIN(mapping->end, *end) - mapping->start;

    if (store_backs(mapping))
        store_discard((struct interval){mapping->offset, mapping->offset + length});
    return 0;
}

void discard_handle_reports(void)
{
    struct uffd_msg report = {0};

    while (reports_are_open() && system_call(SYS_read, reports, &report, sizeof(report)) > 0) {
        uint64_t start = report.arg.remove.start, end = report.arg.remove.end;

        /* The list of mappings cannot be read without a free descriptor. */
        if (report.event == UFFD_EVENT_REMOVE &&
            (!store_is_open() || maps_walk(start, end, zero_mapping, &end) < 0)) {
            discard_unwatch(start, end - start);
            system_call(SYS_madvise, start, end - start, MADV_REMOVE);
            discard_watch(start, end - start);
        }
    }
}
