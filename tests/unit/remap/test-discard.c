/* MADV_DONTNEED on held pages fails or zeroes them, however little memory may be locked. */
#include "tests/unit/remap/support.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define LIMIT (16 * PAGE)
#define ROUNDS 100

static void limit_locking(size_t limit)
{
    drop_capabilities();
    REQUIRE(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit, limit}) == 0);
}

/* Returns whether the call succeeded. */
static bool discard(uint8_t *bytes, size_t length, int advice)
{
    bool succeeded;

    memset(bytes, 1, length);
    succeeded = syscall(SYS_madvise, bytes, length, advice) == 0;
    REQUIRE(!succeeded || is_filled(bytes, 0, length));
    return succeeded;
}

static void discard_within_the_limit(void)
{
    struct region region;

    limit_locking(LIMIT);
    region = region_open(map_private(LIMIT / 2), LIMIT / 2);
    REQUIRE(!discard(region.local, PAGE, MADV_DONTNEED));
    REQUIRE(!discard(region.local, PAGE, MADV_FREE));
}

static void discard_beyond_the_limit(void)
{
    const size_t size = 20 * MIB;
    uint8_t *bytes = memset(map_private(size), 2, size);
    struct region region;

    limit_locking(LIMIT);
    region = region_open(bytes, size);
    REQUIRE(discard(bytes + PAGE, PAGE, MADV_DONTNEED));
    REQUIRE(is_filled(bytes, 2, PAGE) && is_filled(bytes + 2 * PAGE, 2, size - 2 * PAGE));
    REQUIRE(!discard(bytes, size, MADV_FREE));
    REQUIRE(discard(bytes, size, MADV_DONTNEED));
    memset(region.remote, 3, size);
    REQUIRE(is_filled(bytes, 3, size));

    region.local = mremap(bytes, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, map_private(size));
    REQUIRE(region.local != MAP_FAILED && discard(region.local, size, MADV_DONTNEED));
    region_close(&region);
    REQUIRE(discard(region.local, size, MADV_DONTNEED));
    /* The program's own share is untouched. */
    REQUIRE(syscall(SYS_mlock, region.local, LIMIT / 2) == 0);
}

static void *keep_discarding(void *page)
{
    for (unsigned i = 0; i < ROUNDS; i++)
        REQUIRE(discard(page, PAGE, MADV_DONTNEED));
    return NULL;
}

static void discard_during_pauses_and_forks(void)
{
    uint8_t *bytes = map_private(3 * PAGE);
    struct region region;
    pthread_t threads[2];

    limit_locking(0);
    /* It fills neither page, so a fork makes both private for a while. */
    region = region_open(bytes + 1, 2 * PAGE - 2);
    region_unmap(&region);
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        REQUIRE(pthread_create(&threads[i], NULL, keep_discarding, bytes + i * PAGE) == 0);
    for (unsigned i = 0; i < ROUNDS / 5; i++) {
        struct region other = region_open(bytes + 2 * PAGE, PAGE);
        pid_t child;

        region_close(&other);
        child = fork();
        if (child == 0)
            _exit(!discard(bytes, 2 * PAGE, MADV_DONTNEED));
        REQUIRE(status_of(child) == 0);
    }
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        REQUIRE(pthread_join(threads[i], NULL) == 0);
}

/* As Docker does by default. */
static void deny(unsigned number)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, number, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {ARRAY_SIZE(rules), rules};

    REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

static void discard_without_ptrace(void)
{
    deny(SYS_ptrace);
    discard_during_pauses_and_forks();
}

static void discard_in_a_child_and_its_parent(void)
{
    struct region region;

    limit_locking(LIMIT);
    region = region_open(map_private(2 * LIMIT), 2 * LIMIT);
    region_unmap(&region);
    run_in_child(discard_beyond_the_limit);
    REQUIRE(discard(region.local, region.length, MADV_DONTNEED));
}

static void register_without_userfaultfd(void)
{
    uint8_t *bytes = memset(map_private(2 * LIMIT), 2, 2 * LIMIT);
    struct remap_error error;
    struct remap_hold *hold;
    struct region region;

    limit_locking(LIMIT);
    deny(SYS_userfaultfd);
    REQUIRE(remap_range(bytes, 2 * LIMIT, true, false, &hold, &error) == -ENOMEM);
    REQUIRE(strstr(error.message, "ulimit -l") && strstr(error.message, "(jemalloc does)"));
    REQUIRE(is_filled(bytes, 2, 2 * LIMIT) && discard(bytes, 2 * LIMIT, MADV_DONTNEED));

    region = region_open(bytes, LIMIT);
    REQUIRE(!discard(bytes, LIMIT, MADV_DONTNEED));
    region_close(&region);
    setenv("VERBSD_ALLOW_UNLOCKED", "1", 1);
    REQUIRE(remap_range(bytes, 2 * LIMIT, true, false, &hold, &error) == 0);
}

static void run_case(void **state)
{
    run_in_child(*(void (**)(void)) * state);
}

#define IN_CHILD(function)                                                                         \
    ((struct CMUnitTest){#function, run_case, .initial_state = &(void (*)(void)){function}})

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_CHILD(discard_within_the_limit),          IN_CHILD(discard_beyond_the_limit),
        IN_CHILD(discard_during_pauses_and_forks),   IN_CHILD(discard_without_ptrace),
        IN_CHILD(discard_in_a_child_and_its_parent), IN_CHILD(register_without_userfaultfd),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
