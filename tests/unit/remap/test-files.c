/* Shared mappings of files in memory are handed over as they are. */
#include "tests/unit/remap/support.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#define READ_WRITE (PROT_READ | PROT_WRITE)

static int sized(int fd, size_t size)
{
    assert_int_equal(ftruncate(fd, size), 0);
    return fd;
}

static uint8_t *map_shared(void *address, size_t length, int protection, int fd, size_t offset)
{
    int flags = MAP_SHARED | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    void *bytes = mmap(address, length, protection, flags, fd, offset);

    assert_ptr_not_equal(bytes, MAP_FAILED);
    return bytes;
}

static struct remap_hold *take(void *address, size_t length, bool writable)
{
    struct remap_error error;
    struct remap_hold *hold;

    if (remap_range(address, length, writable, true, &hold, &error) < 0)
        fail_msg("%s", error.message);
    return hold;
}

static int lowest_free_descriptor(void)
{
    int fd = dup(STDERR_FILENO);

    close(fd);
    return fd;
}

static void assert_not_taken(void *address, size_t length, int code, const char *words)
{
    int free_before = lowest_free_descriptor();
    struct remap_error error;
    struct remap_hold *hold;

    assert_int_equal(remap_range(address, length, false, true, &hold, &error), code);
    assert_non_null(strstr(error.message, words));
    assert_int_equal(lowest_free_descriptor(), free_before);
}

/* Each extent's first byte is the program's byte at that place. */
static void assert_extents_reach(const struct remap_hold *hold, uint8_t *bytes)
{
    for (size_t i = 0; i < hold->extent_count; bytes += hold->extents[i++].length) {
        uint8_t value = i + 1;

        assert_int_equal(pwrite(hold->extents[i].fd, &value, 1, hold->extents[i].offset), 1);
        assert_int_equal(*bytes, value);
    }
}

static void files_mix_with_moved_pages(void **state)
{
    int fd = sized(memfd_create("pool", 0), 4 * PAGE), copy;
    uint8_t *bytes = map_private(4 * PAGE);
    struct remap_hold *hold;

    map_shared(bytes, PAGE, READ_WRITE, fd, 3 * PAGE);
    map_shared(bytes + 2 * PAGE, PAGE, READ_WRITE, fd, PAGE);
    hold = take(bytes + 5, 3 * PAGE, true);
    close(fd);
    assert_int_equal(hold->extent_count, 4);
    for (size_t i = 0; i < hold->extent_count; i++)
        assert_int_equal(hold->extents[i].is_program_file, i % 2 == 0);
    assert_int_equal(hold->extents[0].offset, 3 * PAGE + 5);
    assert_int_equal(hold->extents[0].length, PAGE - 5);
    assert_int_equal(hold->extents[0].file_size, 4 * PAGE);
    assert_extents_reach(hold, bytes + 5);

    copy = hold->extents[2].fd;
    remap_close_files(hold);
    assert_true(hold->extents[2].fd == -1 && fcntl(copy, F_GETFD) == -1);
    remap_release(hold);
    assert_string_equal(permissions_at(bytes), "rw-s");
    assert_string_equal(permissions_at(bytes + PAGE), "rw-p");
    assert_int_equal(stored_bytes(), 0);
    munmap(bytes, 4 * PAGE);
}

static void a_closed_file_is_found_by_its_path(void **state)
{
    char path[] = "/dev/shm/verbsd-remap-XXXXXX";
    int fd = sized(mkstemp(path), PAGE);
    uint8_t *bytes = map_shared(NULL, PAGE, READ_WRITE, fd, 0);
    struct remap_hold *hold;

    close(fd);
    hold = take(bytes, PAGE, true);
    unlink(path);
    assert_extents_reach(hold, bytes);
    fd = hold->extents[0].fd;
    remap_release(hold);
    assert_int_equal(fcntl(fd, F_GETFD), -1);
    munmap(bytes, PAGE);
}

static void a_read_only_mapping_gives_a_read_only_descriptor(void **state)
{
    int fd = sized(memfd_create("pool", 0), PAGE);
    uint8_t *bytes = map_shared(NULL, PAGE, PROT_READ, fd, 0);
    struct remap_hold *hold = take(bytes, PAGE, false);

    assert_int_equal(fcntl(hold->extents[0].fd, F_GETFL) & O_ACCMODE, O_RDONLY);
    remap_release(hold);
    munmap(bytes, PAGE);
    close(fd);
}

static void a_descriptor_outranks_the_mode_of_its_file(void **state)
{
    int fd = sized(memfd_create("pool", 0), PAGE);
    uint8_t *bytes = map_shared(NULL, PAGE, READ_WRITE, fd, 0);
    struct remap_hold *hold;

    assert_int_equal(fchmod(fd, 0), 0);
    hold = take(bytes, PAGE, true);
    assert_extents_reach(hold, bytes);
    remap_release(hold);
    munmap(bytes, PAGE);
    close(fd);
}

/* Unreserved, they can be mapped even where there are none. */
static void huge_pages_are_taken(void **state)
{
    int fd = memfd_create("huge", MFD_HUGETLB);
    struct remap_hold *hold;
    struct stat status;
    uint8_t *bytes;

    assert_int_equal(fstat(fd, &status), 0);
    bytes = map_shared(NULL, status.st_blksize, READ_WRITE, sized(fd, status.st_blksize), 0);
    hold = take(bytes + PAGE, PAGE, true);
    assert_true(hold->extents[0].is_program_file && hold->extents[0].offset == PAGE);
    remap_release(hold);
    munmap(bytes, status.st_blksize);
    close(fd);
}

static void bad_ranges_leave_nothing_open(void **state)
{
    int fd = sized(memfd_create("pool", 0), PAGE);
    uint8_t *bytes = map_shared(NULL, 2 * PAGE, READ_WRITE, fd, 0);

    assert_not_taken(bytes, PAGE + 1, -EFAULT, "shorter than its mapping");
    munmap(bytes + PAGE, PAGE);
    assert_not_taken(bytes, PAGE + 1, -EFAULT, "no memory is mapped");
    munmap(bytes, PAGE);
    close(fd);
}

/* The kernel lists a deleted file under a name that another may really have. */
static void take_a_file_that_is_gone(void)
{
    char path[] = "/dev/shm/verbsd-remap-XXXXXX", listed[64];
    int fd = sized(mkstemp(path), PAGE), result;
    uint8_t *bytes = map_shared(NULL, PAGE, READ_WRITE, fd, 0);
    struct remap_error error;
    struct remap_hold *hold;

    drop_capabilities();
    close(fd);
    unlink(path);
    snprintf(listed, sizeof(listed), "%s (deleted)", path);
    sized(open(listed, O_RDWR | O_CREAT | O_EXCL, 0600), PAGE);
    result = remap_range(bytes, PAGE, true, true, &hold, &error);
    unlink(listed);
    REQUIRE(result == -EOPNOTSUPP && strstr(error.message, "keep it open"));
}

static void another_file_is_never_taken_instead(void **state)
{
    run_in_child(take_a_file_that_is_gone);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(files_mix_with_moved_pages),
        cmocka_unit_test(a_closed_file_is_found_by_its_path),
        cmocka_unit_test(a_read_only_mapping_gives_a_read_only_descriptor),
        cmocka_unit_test(a_descriptor_outranks_the_mode_of_its_file),
        cmocka_unit_test(huge_pages_are_taken),
        cmocka_unit_test(bad_ranges_leave_nothing_open),
        cmocka_unit_test(another_file_is_never_taken_instead),
    };

    return run_twice(tests, ARRAY_SIZE(tests));
}
