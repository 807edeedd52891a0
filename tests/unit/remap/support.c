#include "tests/unit/remap/support.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define NOBODY 65534
#define PROCMAP_QUERY_REQUEST _IOWR('f', 17, char[104])
#define DEADLINE_NS (60 * NS_PER_S)

static bool confined;

void requirement_failed(const char *condition, int line)
{
    dprintf(STDERR_FILENO, "line %d: %s does not hold\n", line, condition);
    _exit(1);
}

static size_t mapped_length(const struct region *region)
{
    return align_up((uintptr_t)region->local % PAGE + region->length, PAGE);
}

void region_map(struct region *region)
{
    size_t done = 0, first_skew = (uintptr_t)region->local % PAGE;

    region->remote = map_private(mapped_length(region)) + first_skew;
    for (size_t i = 0; i < region->hold->extent_count; i++) {
        const struct remap_extent *extent = &region->hold->extents[i];
        size_t skew = extent->offset % PAGE;

        REQUIRE(skew == (i == 0 ? first_skew : 0));
        REQUIRE(range_fits(extent->offset, extent->length, extent->file_size));
        REQUIRE(fcntl(extent->fd, F_GET_SEALS) & F_SEAL_SHRINK);
        REQUIRE(fcntl(extent->fd, F_GET_SEALS) & F_SEAL_GROW);
        REQUIRE(mmap(region->remote + done - skew, extent->length + skew, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_FIXED, extent->fd, extent->offset - skew) != MAP_FAILED);
        done += extent->length;
    }
    REQUIRE(done == region->length);
}

void region_unmap(struct region *region)
{
    if (region->remote)
        munmap(region->remote - (uintptr_t)region->local % PAGE, mapped_length(region));
    region->remote = NULL;
}

static struct region open_region(void *address, size_t length, bool writable)
{
    struct region region = {.local = address, .length = length};
    struct remap_error error;

    if (remap_range(address, length, writable, false, &region.hold, &error) < 0)
        requirement_failed(error.message, __LINE__);
    region_map(&region);
    return region;
}

struct region region_open(void *address, size_t length)
{
    return open_region(address, length, true);
}

struct region region_open_read_only(const void *address, size_t length)
{
    return open_region((void *)address, length, false);
}

void region_close(struct region *region)
{
    region_unmap(region);
    remap_release(region->hold);
}

void assert_shared(const struct region *region, uint8_t value)
{
    memset(region->local, (uint8_t)~value, region->length);
    assert_true(is_filled(region->remote, ~value, region->length));
    memset(region->remote, value, region->length);
    assert_true(is_filled(region->local, value, region->length));
}

void assert_refused(const void *address, size_t length, bool writable, int code, const char *words)
{
    struct remap_hold *hold = NULL;
    struct remap_error error;

    assert_int_equal(remap_range(address, length, writable, false, &hold, &error), code);
    assert_null(hold);
    if (!strstr(error.message, words))
        fail_msg("\"%s\" lacks \"%s\"", error.message, words);
}

uint8_t *map_private(size_t length)
{
    void *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    REQUIRE(memory != MAP_FAILED);
    return memory;
}

bool is_filled(const void *bytes, uint8_t value, size_t length)
{
    const uint8_t *first = bytes;

    return *first == value && memcmp(first, first + 1, length - 1) == 0;
}

static size_t scan_maps(uintptr_t from, uintptr_t to, char permissions[5])
{
    FILE *maps = fopen("/proc/self/maps", "re");
    char line[4400], *rest;
    size_t count = 0;

    REQUIRE(maps);
    while (fgets(line, sizeof(line), maps)) {
        uintptr_t start = strtoul(line, &rest, 16), end = strtoul(rest + 1, &rest, 16);

        if (start < to && end > from) {
            memcpy(permissions, rest + 1, 4);
            count++;
        }
    }
    fclose(maps);
    return count;
}

const char *permissions_at(const void *address)
{
    static char permissions[5];

    return scan_maps((uintptr_t)address, (uintptr_t)address + 1, permissions) ? permissions : "";
}

size_t mappings_in(const void *address, size_t length)
{
    char permissions[5];

    return scan_maps((uintptr_t)address, (uintptr_t)address + length, permissions);
}

size_t stored_bytes(void)
{
    uint8_t *blank = map_private(PAGE);
    struct region region = region_open(blank, PAGE);
    struct stat status;

    REQUIRE(fstat(region.hold->extents[0].fd, &status) == 0);
    region_close(&region);
    munmap(blank, PAGE);
    return status.st_blocks * 512;
}

int status_of(pid_t child)
{
    int status;

    REQUIRE(child > 0 && waitpid(child, &status, 0) == child);
    return status;
}

void wait_for(atomic_int *value, int least)
{
    for (uint64_t deadline = monotonic_ns() + DEADLINE_NS; atomic_load(value) < least; usleep(100))
        REQUIRE(monotonic_ns() < deadline);
}

void drop_capabilities(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {0};

    REQUIRE(syscall(SYS_capset, &header, none) == 0);
}

void run_in_child(void (*function)(void))
{
    pid_t child = fork();

    if (child == 0) {
        function();
        _exit(0);
    }
    assert_int_equal(status_of(child), 0);
}

static void confine(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_userfaultfd, 5, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_ptrace, 4, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_ioctl, 0, 4),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ, PROCMAP_QUERY_REQUEST, 0, 2),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOTTY),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {ARRAY_SIZE(rules), rules};

    REQUIRE(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}) == 0);
    /* A user namespace may lack that user, and then has no real root to give up. */
    REQUIRE(geteuid() != 0 || setuid(NOBODY) == 0 || errno == EINVAL);
    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    REQUIRE(setenv("VERBSD_ALLOW_UNLOCKED", "1", 1) == 0);
    confined = true;
}

bool is_confined(void)
{
    return confined;
}

int run_twice(const struct CMUnitTest *tests, size_t count)
{
    int failures = _cmocka_run_group_tests("plain", tests, count, NULL, NULL);
    pid_t child;

    fflush(NULL);
    child = fork();
    if (child == 0) {
        confine();
        failures = _cmocka_run_group_tests("confined", tests, count, NULL, NULL);
        fflush(NULL);
        _exit(failures != 0); /* LeakSanitizer's check at exit needs ptrace */
    }
    return status_of(child) != 0 || failures != 0;
}
