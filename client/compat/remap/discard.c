#include "client/compat/remap/discard.h"

#include "client/compat/remap/pause.h"
#include "client/compat/remap/store.h"
#include "client/compat/remap/system.h"

#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define RETRY_DELAY_NS (10 * NS_PER_MS)

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool tried;
static _Atomic int reports = -1;
static struct stat reports_status;

/*
 * Whether that much more can be locked, and still leave half of the limit to the program.
 * Only the kernel knows how much is locked already and whether the limit binds this process, so it
 * is asked to lock that much address space.
 */
static bool can_lock(uint64_t length)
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
    return (can_lock(length) && lock(address, length)) || discard_watch(address, length) ||
           lock(address, length);
}

static bool reports_are_open(void)
{
    return reports >= 0 && system_is_file(reports, reports_status.st_dev, reports_status.st_ino);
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

static int zero_mapping(const struct mapping *mapping, void *context)
{
    const uint64_t *end = context;
    uint64_t length = MIN(mapping->end, *end) - mapping->start;

    if (store_backs(mapping))
        store_discard((struct interval){mapping->offset, mapping->offset + length});
    return 0;
}

/*
 * Zeroes the pages of every reported discard. Taking a report lets its system call finish, so no
 * thread may be able to return from the kernel meanwhile.
 */
static int handle_reports(void *unused)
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
    return 0;
}

/* Any user may have this kind. Unless mremap() is reported, it ends the watch on what it moves. */
static bool open_reports(void)
{
    const uint64_t features =
        UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_WP_HUGETLBFS_SHMEM;
    int fd = seccomp_tolerates_userfaultfd()
                 ? system_open_userfaultfd(UFFD_USER_MODE_ONLY, features)
                 : -EPERM;

    if (fd < 0)
        return false;
    system_call(SYS_fstat, fd, &reports_status);
    pause_unblock = handle_reports;
    reports = fd;
    return true;
}

static void close_reports(void)
{
    if (reports_are_open())
        system_call(SYS_close, reports);
    reports = -1;
}

/* Never takes store_lock: a fork holds that while it waits for an allocator that is discarding. */
static void *watch(void *unused)
{
    struct pollfd wanted = {.fd = reports, .events = POLLIN};

    system_call(SYS_prctl, PR_SET_NAME, "verbsd-discards");
    while (reports_are_open())
        if (system_call(SYS_ppoll, &wanted, 1, NULL, NULL) > 0 &&
            pause_run(handle_reports, NULL) < 0)
            system_sleep(RETRY_DELAY_NS);
    return NULL;
}

bool discard_needs_watcher(uint64_t more_bytes)
{
    return !tried && !can_lock(more_bytes);
}

void discard_start_watcher(void)
{
    sigset_t all, previous;
    pthread_t thread;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_mutex_lock(&start_lock);
    if (!tried && open_reports()) {
        if (pthread_create(&thread, NULL, watch, NULL) == 0)
            pthread_detach(thread);
        else
            close_reports();
    }
    tried = true;
    pthread_mutex_unlock(&start_lock);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

void discard_forget_watcher(void)
{
    close_reports();
    pthread_mutex_init(&start_lock, NULL);
    tried = false;
}
