/* Every kind of memory is either shared faithfully or refused with advice. */
#include "tests/unit/remap/support.h"

#include <alloca.h>
#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/resource.h>
#include <sys/shm.h>

static uint8_t in_data[6000] = {1};
static uint8_t in_bss[20000];
static __thread uint8_t in_thread_storage[300];
static const char constant[] = "a string constant";

/* Shares all but the first and last byte, which stand for the neighbours. */
static void round_trip(uint8_t *bytes, size_t length)
{
    struct region region;

    memset(bytes, 0x11, length);
    region = region_open(bytes + 1, length - 2);
    assert_true(is_filled(region.remote, 0x11, region.length));
    assert_shared(&region, 0x22);
    region_close(&region);

    assert_true(is_filled(bytes + 1, 0x22, length - 2));
    assert_int_equal(bytes[0], 0x11);
    assert_int_equal(bytes[length - 1], 0x11);
    assert_int_equal(permissions_at(bytes + 1)[3], 'p');
    assert_int_equal(permissions_at(bytes + length - 2)[3], 'p');
}

static void heap_of_any_size(void **state)
{
    const size_t sizes[] = {3, 100, 4096, 4099, 70000, MIB, 9 * MIB};

    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        uint8_t *bytes = malloc(sizes[i]);

        round_trip(bytes, sizes[i]);
        free(bytes);
    }
}

static void static_and_thread_local_data(void **state)
{
    round_trip(in_data, sizeof(in_data));
    round_trip(in_bss, sizeof(in_bss));
    round_trip(in_thread_storage, sizeof(in_thread_storage));
}

static void errno_is_left_alone(void **state)
{
    struct remap_error error;
    struct remap_hold *hold;

    errno = EDOM;
    assert_int_equal(remap_range(&errno, sizeof(errno), true, false, &hold, &error), 0);
    remap_release(hold);
    assert_int_equal(remap_range(NULL, 1, true, false, &hold, &error), -EFAULT);
    assert_int_equal(errno, EDOM);
}

/* Returns how many mappings the bytes lie in afterwards. */
static __attribute__((noinline)) size_t use_stack(size_t padding, size_t length)
{
    uint8_t *bytes = alloca(padding + length);

    round_trip(bytes, length);
    return mappings_in(bytes + 1, length - 2);
}

static void own_stack_at_any_depth(void **state)
{
    for (size_t padding = 0; padding < PAGE; padding += 336)
        use_stack(padding, 64);
    assert_int_equal(use_stack(0, 300000), 1);
}

static void stack_grows_below_its_lowest_page(void **state)
{
    uint8_t *lowest = (uint8_t *)align_down((uintptr_t)__builtin_frame_address(0), PAGE);
    struct remap_error error;
    struct remap_hold *hold;
    unsigned char resident;

    while (mincore(lowest - PAGE, PAGE, &resident) == 0)
        lowest -= PAGE;
    assert_int_equal(remap_range(lowest, PAGE, true, false, &hold, &error), 0);
    use_stack((uint8_t *)__builtin_frame_address(0) - lowest + MIB / 4, 64);
    remap_release(hold);
}

static int file_of(size_t length, uint8_t value)
{
    char path[] = "/tmp/verbsd-remap-XXXXXX";
    uint8_t *contents = memset(map_private(length), value, length);
    int fd = mkstemp(path);

    unlink(path);
    assert_int_equal(write(fd, contents, length), length);
    munmap(contents, length);
    return fd;
}

static void private_file_mapping_leaves_its_file_alone(void **state)
{
    int fd = file_of(3 * PAGE, 0x33);
    uint8_t *bytes = mmap(NULL, 4 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0), stored;
    struct region region = region_open(bytes, 2 * PAGE);

    assert_true(is_filled(region.remote, 0x33, region.length));
    assert_shared(&region, 0x44);
    region_close(&region);
    assert_int_equal(pread(fd, &stored, 1, PAGE), 1);
    assert_int_equal(stored, 0x33);

    assert_refused(bytes, 4 * PAGE, false, -EFAULT, "shorter than its mapping");
    assert_string_equal(permissions_at(bytes), "rw-p");
    assert_true(is_filled(bytes, 0x44, 2 * PAGE));
    assert_int_equal(stored_bytes(), 0);
    munmap(bytes, 4 * PAGE);
    close(fd);
}

static void protections_are_kept(void **state)
{
    uint8_t *bytes = memset(map_private(3 * PAGE), 0x55, 3 * PAGE);
    struct region region, text = region_open_read_only(constant, sizeof(constant));

    assert_string_equal((char *)text.remote, "a string constant");
    region_close(&text);

    mprotect(bytes, PAGE, PROT_READ);
    mprotect(bytes + PAGE, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC);
    region = region_open_read_only(bytes, 3 * PAGE);
    assert_int_equal(region.hold->extent_count, 1);
    assert_true(is_filled(region.remote, 0x55, 3 * PAGE));
    assert_string_equal(permissions_at(bytes), "r--s");
    assert_string_equal(permissions_at(bytes + PAGE), "rwxs");
    assert_refused(bytes, PAGE, true, -EFAULT, "read-only");

    mprotect(bytes + 2 * PAGE, PAGE, PROT_NONE);
    region_close(&region);
    assert_string_equal(permissions_at(bytes), "r--p");
    assert_string_equal(permissions_at(bytes + PAGE), "rwxp");
    assert_string_equal(permissions_at(bytes + 2 * PAGE), "---p");
    mprotect(bytes, 3 * PAGE, PROT_READ);
    assert_true(is_filled(bytes, 0x55, 3 * PAGE));
    munmap(bytes, 3 * PAGE);
}

static void bad_ranges_change_nothing(void **state)
{
    uint8_t *bytes = map_private(4 * PAGE);

    assert_refused(bytes, 0, false, -EINVAL, "empty");
    assert_refused(bytes, SIZE_MAX, false, -EINVAL, "wraps");
    assert_refused(NULL, 1, false, -EFAULT, "no memory is mapped at 0");
    assert_refused((void *)(UINT64_C(1) << 63), 1, false, -EFAULT, "no memory is mapped");

    mprotect(bytes + 3 * PAGE, PAGE, PROT_NONE);
    assert_refused(bytes + 2 * PAGE, PAGE + 1, false, -EFAULT, "not readable");
    munmap(bytes + PAGE, PAGE);
    assert_refused(bytes, PAGE + 1, false, -EFAULT, "no memory is mapped");
    assert_refused(bytes, 3 * PAGE, false, -EFAULT, "no memory is mapped");
    assert_string_equal(permissions_at(bytes), "rw-p");
    munmap(bytes, 4 * PAGE);
}

static void assert_mapping_refused(void *mapping, size_t length, const char *words)
{
    assert_ptr_not_equal(mapping, MAP_FAILED);
    assert_refused(mapping, 1, false, -EOPNOTSUPP, words);
    assert_refused(mapping, 1, false, -EOPNOTSUPP, "libverbsd's buffers");
    munmap(mapping, length);
}

static void shared_and_special_mappings_are_refused(void **state)
{
    int fd = file_of(PAGE, 1), segment = shmget(IPC_PRIVATE, PAGE, 0600);
    void *attached = shmat(segment, NULL, 0);

    shmctl(segment, IPC_RMID, NULL);
    assert_mapping_refused(attached, PAGE, "System V");
    assert_mapping_refused(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0), PAGE, "of a file");
    assert_mapping_refused(mmap(NULL, PAGE, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0), PAGE,
                           "MAP_PRIVATE");
    assert_refused((void *)getauxval(AT_SYSINFO_EHDR), 1, false, -EOPNOTSUPP, "device or kernel");
    close(fd);
}

/* Unreserved, they can be mapped even where there are none. */
static void huge_pages_are_refused(void **state)
{
    const int flags = MAP_PRIVATE | MAP_NORESERVE;
    int fd = memfd_create("huge", MFD_HUGETLB);

    assert_mapping_refused(
        mmap(NULL, 2 * MIB, PROT_READ, flags | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0), 2 * MIB,
        "MAP_HUGETLB");
    assert_mapping_refused(mmap(NULL, 2 * MIB, PROT_READ, flags, fd, 0), 2 * MIB, "hugetlbfs");
    close(fd);
}

static void process_limits_are_explained(void **state)
{
    pid_t child = fork();

    if (child == 0) {
        struct remap_error error;
        struct remap_hold *hold;
        struct rlimit limit;

        getrlimit(RLIMIT_FSIZE, &limit);
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, limit.rlim_max});
        REQUIRE(remap_range(in_bss, 1, true, false, &hold, &error) == -EFBIG);
        REQUIRE(strstr(error.message, "ulimit -f"));
        setrlimit(RLIMIT_FSIZE, &limit);

        REQUIRE(remap_range(in_bss, 1, true, false, &hold, &error) == 0);
        dup2(STDERR_FILENO, hold->extents[0].fd);
        REQUIRE(remap_range(in_data, 1, true, false, &hold, &error) == -EBADF);
        _exit(0);
    }
    assert_int_equal(status_of(child), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(heap_of_any_size),
        cmocka_unit_test(static_and_thread_local_data),
        cmocka_unit_test(errno_is_left_alone),
        cmocka_unit_test(own_stack_at_any_depth),
        cmocka_unit_test(stack_grows_below_its_lowest_page),
        cmocka_unit_test(private_file_mapping_leaves_its_file_alone),
        cmocka_unit_test(protections_are_kept),
        cmocka_unit_test(bad_ranges_change_nothing),
        cmocka_unit_test(shared_and_special_mappings_are_refused),
        cmocka_unit_test(huge_pages_are_refused),
        cmocka_unit_test(process_limits_are_explained),
    };

    return run_twice(tests, ARRAY_SIZE(tests));
}
