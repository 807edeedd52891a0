/* Regions that overlap, and memory that is unmapped, moved or reused while it is held. */
#include "client/compat/remap/store.h"
#include "tests/unit/remap/support.h"

static int store_is_empty(void **state)
{
    return stored_bytes() == 0 ? 0 : -1;
}

static void assert_private(const uint8_t *bytes, size_t length)
{
    for (size_t done = 0; done < length; done += PAGE)
        assert_string_equal(permissions_at(bytes + done), "rw-p");
}

static void pages_stay_shared_until_their_last_hold_goes(void **state)
{
    uint8_t *bytes = map_private(5 * PAGE);
    struct region left = region_open(bytes + 10, PAGE), twin = region_open(bytes + 10, PAGE);
    struct region right = region_open(bytes + 3 * PAGE, PAGE + 1);
    struct region all = region_open(bytes, 5 * PAGE);

    assert_shared(&all, 1);
    assert_true(is_filled(left.remote, 1, left.length));
    region_close(&all);
    region_close(&twin);
    assert_string_equal(permissions_at(bytes + 2 * PAGE), "rw-p");
    assert_shared(&left, 2);
    assert_shared(&right, 3);
    region_close(&left);
    region_close(&right);
    assert_true(is_filled(bytes + 2 * PAGE, 1, PAGE));
    assert_private(bytes, 5 * PAGE);
    munmap(bytes, 5 * PAGE);
}

/* Against a private copy of what the memory should hold. */
static void random_regions_match_a_model(void **state)
{
    const size_t size = 24 * PAGE;
    uint8_t *bytes = map_private(size), *model = map_private(size);
    struct region regions[8] = {0};
    unsigned seed = 1;

    for (unsigned step = 0; step < 600; step++) {
        struct region *region = &regions[rand_r(&seed) % ARRAY_SIZE(regions)];
        size_t start = rand_r(&seed) % size, length = 1 + rand_r(&seed) % (5 * PAGE);

        if (region->hold) {
            memset(region->remote, step, region->length);
            memset(model + (region->local - bytes), step, region->length);
            region_close(region);
        }
        *region = region_open(bytes + start, MIN(length, size - start));
        assert_int_equal(memcmp(region->remote, model + start, region->length), 0);
        assert_int_equal(memcmp(bytes, model, size), 0);
    }
    for (size_t i = 0; i < ARRAY_SIZE(regions); i++)
        region_close(&regions[i]);
    assert_private(bytes, size);
    munmap(bytes, size);
    munmap(model, size);
}

static void released_memory_is_ordinary(void **state)
{
    const int flags[] = {0, MAP_NORESERVE, MAP_STACK};

    for (size_t i = 0; i < ARRAY_SIZE(flags); i++) {
        uint8_t *bytes = mmap(NULL, 8 * PAGE, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | flags[i], -1, 0);
        struct region region = region_open((uint8_t *)memset(bytes, 1, 8 * PAGE) + PAGE, 3 * PAGE);

        region_close(&region);
        assert_int_equal(mappings_in(bytes, 8 * PAGE), 1);
        bytes = mremap(bytes, 8 * PAGE, 64 * PAGE, MREMAP_MAYMOVE);
        assert_true(bytes != MAP_FAILED && is_filled(bytes, 1, 8 * PAGE));
        assert_int_equal(madvise(bytes, 8 * PAGE, MADV_DONTNEED), 0);
        assert_true(is_filled(bytes, 0, 64 * PAGE));
        munmap(bytes, 64 * PAGE);
    }
}

/* Or else what the program prints would land in its registered memory. */
static void the_store_is_never_a_standard_stream(void **state)
{
    pid_t child = fork();

    if (child == 0) {
        uint8_t *bytes = map_private(PAGE);
        struct remap_error error;
        static struct remap_hold *hold;

        for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
            close(fd);
        _exit(remap_range(bytes, PAGE, true, false, &hold, &error) < 0 ||
              hold->extents[0].fd <= STDERR_FILENO);
    }
    assert_int_equal(status_of(child), 0);
}

static void address_is_reused_while_held(void **state)
{
    uint8_t *bytes = memset(map_private(3 * PAGE), 1, 3 * PAGE);
    struct region old = region_open(bytes, 3 * PAGE), new;

    assert_ptr_equal(mmap(bytes + PAGE, 2 * PAGE, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                     bytes + PAGE);
    new = region_open(bytes, 2 * PAGE);
    assert_true(is_filled(new.remote + PAGE, 0, PAGE));
    assert_shared(&new, 2);
    assert_true(is_filled(old.remote + PAGE, 1, 2 * PAGE));

    memset(old.remote + PAGE, 3, 2 * PAGE);
    region_close(&old);
    assert_true(is_filled(bytes, 2, 2 * PAGE) && is_filled(bytes + 2 * PAGE, 0, PAGE));
    assert_shared(&new, 4);

    munmap(bytes, 3 * PAGE);
    region_close(&new);
    assert_string_equal(permissions_at(bytes), "");
}

static void growing_a_held_mapping_spares_its_neighbour(void **state)
{
    const size_t length = is_confined() ? 20 * MIB : 16 * PAGE; /* locked pages grow only so far */
    uint8_t *bytes = memset(map_private(4 * PAGE), 1, 4 * PAGE);
    struct region first = region_open(bytes, 2 * PAGE);
    struct region second = region_open(bytes + 2 * PAGE, 2 * PAGE), tail;
    uint8_t *moved = mremap(bytes, 2 * PAGE, length, MREMAP_MAYMOVE);

    assert_ptr_not_equal(moved, MAP_FAILED);
    assert_true(is_filled(moved + 2 * PAGE, 0, length - 2 * PAGE));
    memset(moved, 2, length);
    assert_true(is_filled(second.local, 1, 2 * PAGE));
    assert_true(is_filled(first.remote, 2, 2 * PAGE));

    tail = region_open(moved + 8 * PAGE, PAGE);
    region_close(&first);
    assert_string_equal(permissions_at(moved), "rw-p");
    assert_shared(&tail, 2);
    region_close(&tail);
    assert_string_equal(permissions_at(moved + length - 1), "rw-p");
    assert_true(is_filled(moved, 2, length));
    region_close(&second);
    munmap(moved, length);
    munmap(second.local, 2 * PAGE);
}

static void memory_is_reallocated_and_freed_while_held(void **state)
{
    for (size_t size = 100; size < 4 * MIB; size *= 7) {
        uint8_t *bytes = memset(malloc(size), 1, size);
        struct region before = region_open(bytes, size), after;

        bytes = realloc(bytes, 3 * size);
        assert_true(is_filled(bytes, 1, size));
        after = region_open(bytes, 3 * size);
        assert_shared(&after, 2);
        region_close(&before);
        assert_shared(&after, 3);
        free(bytes);

        bytes = calloc(3, size);
        assert_true(is_filled(bytes, 0, 3 * size));
        memset(bytes, 4, 3 * size);
        region_close(&after);
        assert_true(is_filled(bytes, 4, 3 * size));
        free(bytes);
    }
}

/* Nothing here makes malloc() move the break: the holds are small and come from its free lists. */
static void heap_is_trimmed_while_held(void **state)
{
    uint8_t *top = sbrk(4 * PAGE), *bytes = (uint8_t *)align_up((uintptr_t)top, PAGE);
    struct region old = region_open(memset(bytes, 1, 2 * PAGE), 2 * PAGE), new;

    assert_ptr_equal(sbrk(-4 * (long)PAGE), top + 4 * PAGE);
    assert_ptr_equal(sbrk(4 * PAGE), top);
    assert_true(is_filled(bytes, 0, 2 * PAGE));
    new = region_open(bytes, 2 * PAGE);
    assert_shared(&new, 2);
    assert_true(is_filled(old.remote, 1, 2 * PAGE));
    region_close(&old);
    assert_shared(&new, 3);
    region_close(&new);
    sbrk(-4 * (long)PAGE);
}

static void untouched_pages_take_no_room(void **state)
{
    const size_t size = 256 * MIB;
    uint8_t *bytes = map_private(size);
    struct region region;

    bytes[size / 3] = 1;
    region = region_open(bytes, size);
    assert_int_equal(region.hold->extent_count, 1);
    assert_in_range(stored_bytes(), PAGE, 2 * MIB);
    region.remote[size - 1] = 2;
    region_close(&region);
    assert_int_equal(bytes[size / 3], 1);
    assert_int_equal(bytes[size - 1], 2);
    munmap(bytes, size);
}

static void many_small_regions_share_one_mapping(void **state)
{
    enum {
        COUNT = 3000,
        SIZE = 1001
    };
    static struct remap_hold *holds[COUNT];
    uint8_t *bytes = map_private(COUNT * SIZE);
    struct remap_error error;

    for (size_t i = 0; i < COUNT; i++)
        assert_int_equal(
            remap_range(memset(bytes + i * SIZE, i, SIZE), SIZE, true, false, &holds[i], &error),
            0);
    assert_int_equal(mappings_in(bytes, COUNT * SIZE), 1);
    for (size_t i = 0; i < COUNT; i++) {
        remap_release(holds[i]);
        assert_true(is_filled(bytes + i * SIZE, i, SIZE));
    }
    munmap(bytes, COUNT * SIZE);
}

static void extents_are_limited(void **state)
{
    static struct remap_hold *holds[REMAP_MAX_EXTENTS + 1];
    uint8_t *bytes = map_private(ARRAY_SIZE(holds) * PAGE);
    struct remap_error error;
    struct region most;

    for (size_t i = ARRAY_SIZE(holds); i-- > 0;)
        assert_int_equal(remap_range(bytes + i * PAGE, PAGE, true, false, &holds[i], &error), 0);
    assert_refused(bytes, ARRAY_SIZE(holds) * PAGE, true, -ENOMEM, "before the regions inside");
    most = region_open(bytes, REMAP_MAX_EXTENTS * PAGE);
    assert_int_equal(most.hold->extent_count, REMAP_MAX_EXTENTS);
    assert_shared(&most, 1);
    region_close(&most);
    for (size_t i = 0; i < ARRAY_SIZE(holds); i++)
        remap_release(holds[i]);
    munmap(bytes, ARRAY_SIZE(holds) * PAGE);
}

/* So many that old kernels' list of mappings is too long to read for each. */
static void scattered_regions_are_still_checked(void **state)
{
    enum {
        COUNT = 600
    };
    static struct remap_hold *holds[COUNT];
    uint8_t *bytes = map_private((2 * COUNT + 8) * PAGE), *rest = bytes + 2 * COUNT * PAGE;
    struct remap_error error;
    struct region first, second;

    for (size_t i = 0; i < COUNT; i++)
        assert_int_equal(
            remap_range(memset(bytes + 2 * i * PAGE, i, 64), 64, true, false, &holds[i], &error),
            0);

    munmap(rest, PAGE);
    assert_refused(rest, 1, true, -EFAULT, "no memory is mapped");
    assert_ptr_equal(
        mmap(rest, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
        rest);
    assert_refused(rest, 1, true, -EOPNOTSUPP, "shared anonymous");
    first = region_open(rest + 7 * PAGE, 1);
    mprotect(rest + PAGE, PAGE, PROT_READ);
    assert_refused(rest + PAGE, 1, true, -EFAULT, "read-only");
    region_close(&first);

    /* The second region takes the first one's address, and must outlive its release. */
    first = region_open(rest + 3 * PAGE, PAGE);
    second = region_open(rest + 5 * PAGE, PAGE);
    second.local = mremap(second.local, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, first.local);
    region_close(&first);
    assert_shared(&second, 1);
    region_close(&second);

    mprotect(bytes + 2 * (COUNT - 1) * PAGE, PAGE, PROT_READ);
    for (size_t i = COUNT; i-- > 0;) {
        remap_release(holds[i]);
        assert_true(is_filled(bytes + 2 * i * PAGE, i, 64));
    }
    assert_string_equal(permissions_at(bytes + 2 * (COUNT - 1) * PAGE), "r--p");
    munmap(bytes, (2 * COUNT + 8) * PAGE);
}

static void slots_are_reused_when_they_run_out(void **state)
{
    uint8_t *bytes = map_private(PAGE);
    struct region region = region_open(bytes, PAGE);
    uint64_t taken = store_slot_end(region.hold->extents[0].offset);

    for (int64_t count = 2 * (STORE_SIZE / store_slot_end(0)); count > 0; count--) {
        int64_t offset = store_fresh_offset();

        if (offset <= 0 || (uint64_t)offset >= STORE_SIZE || store_slot_end(offset) == taken)
            fail_msg("got offset %lld", (long long)offset);
    }
    assert_shared(&region, 1);
    region_close(&region);
    munmap(bytes, PAGE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(pages_stay_shared_until_their_last_hold_goes, store_is_empty),
        cmocka_unit_test_teardown(random_regions_match_a_model, store_is_empty),
        cmocka_unit_test_teardown(released_memory_is_ordinary, store_is_empty),
        cmocka_unit_test_teardown(the_store_is_never_a_standard_stream, store_is_empty),
        cmocka_unit_test_teardown(address_is_reused_while_held, store_is_empty),
        cmocka_unit_test_teardown(growing_a_held_mapping_spares_its_neighbour, store_is_empty),
        cmocka_unit_test_teardown(memory_is_reallocated_and_freed_while_held, store_is_empty),
        cmocka_unit_test_teardown(heap_is_trimmed_while_held, store_is_empty),
        cmocka_unit_test_teardown(untouched_pages_take_no_room, store_is_empty),
        cmocka_unit_test_teardown(many_small_regions_share_one_mapping, store_is_empty),
        cmocka_unit_test_teardown(extents_are_limited, store_is_empty),
        cmocka_unit_test_teardown(scattered_regions_are_still_checked, store_is_empty),
        cmocka_unit_test_teardown(slots_are_reused_when_they_run_out, store_is_empty),
    };

    return run_twice(tests, ARRAY_SIZE(tests));
}
