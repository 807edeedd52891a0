/* ibv_reg_mr() on a program's own memory, judged by real transfers through the daemon. */
#include "tests/compat/loopback.h"
#include "util/macros.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)
#define PAGE ((size_t)getpagesize())
#define MIB ((size_t)1 << 20)
#define DEADLINE_NS (60 * NS_PER_S)

static struct loopback loopback;

static struct ibv_mr *register_memory(void *address, size_t length, int access)
{
    struct ibv_mr *mr = ibv_reg_mr(loopback.pd, address, length, access);

    if (!mr)
        fail_msg("ibv_reg_mr: %s", strerror(errno));
    return mr;
}

static void deregister(struct ibv_mr *mr)
{
    assert_int_equal(ibv_dereg_mr(mr), 0);
}

static char *map(size_t length, int flags)
{
    char *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, flags | MAP_ANONYMOUS, -1, 0);

    assert_ptr_not_equal(memory, MAP_FAILED);
    return memory;
}

static bool holds_only(const char *bytes, char value, size_t length)
{
    while (length > 0 && bytes[length - 1] == value)
        length--;
    return length == 0;
}

static void post_copy(const struct ibv_mr *to, const struct ibv_mr *from, size_t length)
{
    struct ibv_sge source;
    struct ibv_send_wr request = loopback_write(&loopback, &source, 0), *bad;

    source = (struct ibv_sge){(uintptr_t)from->addr, length, from->lkey};
    request.wr.rdma.remote_addr = (uintptr_t)to->addr;
    request.wr.rdma.rkey = to->rkey;
    assert_int_equal(ibv_post_send(loopback.sender, &request, &bad), 0);
}

static void copy(const struct ibv_mr *to, const struct ibv_mr *from, size_t length)
{
    post_copy(to, from, length);
    assert_int_equal(loopback_wait(&loopback).status, IBV_WC_SUCCESS);
}

/* Sends out what the program stored in the region, then has a write fill it with `value`. */
static void exchange(const struct ibv_mr *mr, char value)
{
    size_t length = mr->length;
    char *other = malloc(length);
    struct ibv_mr *peer = register_memory(other, length, ACCESS);

    memset(mr->addr, ~value, length);
    copy(peer, mr, length);
    assert_true(holds_only(other, ~value, length));
    memset(other, value, length);
    copy(mr, peer, length);
    assert_true(holds_only(mr->addr, value, length));
    deregister(peer);
    free(other);
}

static void exchange_inside(char *bytes, size_t length)
{
    struct ibv_mr *mr = register_memory((char *)memset(bytes, 1, length) + 1, length - 2, ACCESS);

    exchange(mr, 2);
    deregister(mr);
    assert_true(bytes[0] == 1 && holds_only(bytes + 1, 2, length - 2) && bytes[length - 1] == 1);
}

static void every_kind_of_private_memory(void **state)
{
    static __thread char in_thread_storage[200];
    static char in_data[5000] = {1}, in_bss[9000];
    char on_stack[6000];

    for (size_t length = 3; length < 30 * MIB; length *= 23) {
        char *on_heap = malloc(length);

        exchange_inside(on_heap, length);
        free(on_heap);
    }
    exchange_inside(on_stack, sizeof(on_stack));
    exchange_inside(in_data, sizeof(in_data));
    exchange_inside(in_bss, sizeof(in_bss));
    exchange_inside(in_thread_storage, sizeof(in_thread_storage));
}

static void constant_is_sent_to_a_spinning_reader(void **state)
{
    static const char greeting[] = "hello";
    struct ibv_mr *source = register_memory((void *)greeting, sizeof(greeting), 0);
    volatile char *last = &loopback.memory[4];

    post_copy(loopback.mr, source, sizeof(greeting));
    for (uint64_t deadline = monotonic_ns() + DEADLINE_NS; *last != 'o'; usleep(100))
        assert_true(monotonic_ns() < deadline);
    assert_int_equal(loopback_wait(&loopback).status, IBV_WC_SUCCESS);
    assert_string_equal(loopback.memory, "hello");
    deregister(source);
}

static void region_over_separately_registered_pages(void **state)
{
    char *bytes = map(8 * PAGE, MAP_PRIVATE);
    struct ibv_mr *first = register_memory(bytes + PAGE + 5, 10, ACCESS);
    struct ibv_mr *second = register_memory(bytes + 5 * PAGE, PAGE, ACCESS);
    struct ibv_mr *all = register_memory(bytes + 7, 8 * PAGE - 9, ACCESS);

    exchange(all, 1);
    deregister(first);
    exchange(all, 2);
    deregister(all);
    exchange(second, 3);
    deregister(second);
    assert_int_equal(madvise(bytes, 8 * PAGE, MADV_DONTNEED), 0);
    assert_true(holds_only(bytes, 0, 8 * PAGE));
    munmap(bytes, 8 * PAGE);
}

static void address_is_reused_while_registered(void **state)
{
    char *bytes = memset(map(PAGE, MAP_PRIVATE), 1, PAGE);
    struct ibv_mr *old = register_memory(bytes, 100, ACCESS), *new;

    assert_ptr_equal(
        mmap(bytes, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
        bytes);
    new = register_memory(bytes, 100, ACCESS);
    exchange(new, 2);
    copy(loopback.mr, old, 100);
    assert_true(holds_only(loopback.memory, 1, 100));
    deregister(old);
    exchange(new, 3);
    deregister(new);
    munmap(bytes, PAGE);
}

static void parent_goes_on_after_fork(void **state)
{
    char on_stack[64], *on_heap = malloc(5 * PAGE);
    struct ibv_mr *small = register_memory(on_stack, sizeof(on_stack), ACCESS);
    struct ibv_mr *large = register_memory(on_heap, 5 * PAGE, ACCESS);
    int ends[2], status;
    pid_t child;

    exchange(small, 1);
    exchange(large, 1);
    assert_int_equal(pipe(ends), 0);
    child = fork();
    if (child == 0) {
        bool intact = read(ends[0], &status, 1) == 1 && holds_only(on_heap, 1, 5 * PAGE) &&
                      holds_only(on_stack, 1, sizeof(on_stack));

        memset(on_stack, 3, sizeof(on_stack));
        memset(on_heap, 3, 5 * PAGE);
        _exit(!intact);
    }
    exchange(small, 2);
    exchange(large, 2);
    assert_int_equal(write(ends[1], "", 1), 1);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_true(holds_only(on_stack, 2, sizeof(on_stack)) && holds_only(on_heap, 2, 5 * PAGE));
    deregister(small);
    deregister(large);
    free(on_heap);
    close(ends[0]);
    close(ends[1]);
}

static struct {
    _Alignas(128) volatile uint64_t counter;
    atomic_bool stop, fork_wanted;
    char bytes[64];
} crowded;

/* Returns other than NULL if a write was lost or a child failed. */
static void *count_and_fork(void *unused)
{
    sigset_t all;

    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    for (uint64_t expected = 0; !crowded.stop; expected++) {
        int status = 0;

        if (crowded.counter++ != expected)
            return &crowded;
        if (crowded.fork_wanted && atomic_exchange(&crowded.fork_wanted, false)) {
            pid_t child = fork();

            if (child == 0)
                _exit(crowded.counter-- != expected + 1);
            if (waitpid(child, &status, 0) != child || status != 0)
                return &crowded;
        }
    }
    return NULL;
}

static void another_thread_writes_beside_it_and_forks(void **state)
{
    pthread_t thread;
    void *failure;

    assert_int_equal(pthread_create(&thread, NULL, count_and_fork, NULL), 0);
    for (int round = 0; round < 20; round++) {
        struct ibv_mr *mr = register_memory(crowded.bytes, sizeof(crowded.bytes), ACCESS);

        crowded.fork_wanted = true;
        exchange(mr, round);
        deregister(mr);
    }
    crowded.stop = true;
    assert_int_equal(pthread_join(thread, &failure), 0);
    assert_null(failure);
}

static void thousands_of_small_regions(void **state)
{
    static struct ibv_mr *regions[2000];

    for (size_t i = 0; i < ARRAY_SIZE(regions); i++)
        regions[i] = register_memory(malloc(200), 200, ACCESS);
    for (size_t i = 0; i < ARRAY_SIZE(regions); i++) {
        void *bytes = regions[i]->addr;

        if (i % 200 == 0)
            exchange(regions[i], 1);
        deregister(regions[i]);
        free(bytes);
    }
}

static void assert_refused(void *address, int access, int code)
{
    assert_null(ibv_reg_mr(loopback.pd, address, PAGE, access));
    assert_int_equal(errno, code);
}

static void bad_and_shared_memory_is_refused(void **state)
{
    char *bytes = map(PAGE, MAP_PRIVATE), *shared = map(PAGE, MAP_SHARED);

    assert_refused(NULL, 0, EFAULT);
    mprotect(bytes, PAGE, PROT_READ);
    assert_refused(bytes, ACCESS, EFAULT);
    /* Root can get at the file behind it, and a host device pins that. */
    if (getenv("VERBSD_TEST_DEVICE") && geteuid() == 0)
        exchange_inside(shared, PAGE);
    else
        assert_refused(shared, ACCESS, EOPNOTSUPP);
    munmap(bytes, PAGE);
    munmap(shared, PAGE);
}

static int open_loopback(void **state)
{
    loopback_open(&loopback);
    return 0;
}

static int close_loopback(void **state)
{
    loopback_close(&loopback);
    return 0;
}

/* Arguments: a pattern of the tests to run, and one of those to leave out. */
int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kind_of_private_memory),
        cmocka_unit_test(constant_is_sent_to_a_spinning_reader),
        cmocka_unit_test(region_over_separately_registered_pages),
        cmocka_unit_test(address_is_reused_while_registered),
        cmocka_unit_test(parent_goes_on_after_fork),
        cmocka_unit_test(another_thread_writes_beside_it_and_forks),
        cmocka_unit_test(thousands_of_small_regions),
        cmocka_unit_test(bad_and_shared_memory_is_refused),
    };

    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    if (argc > 2)
        cmocka_set_skip_filter(argv[2]);
    return cmocka_run_group_tests(tests, open_loopback, close_loopback);
}
