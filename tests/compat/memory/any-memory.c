/* Regions that are reached by address take any memory, and disturb nothing. */
#include "tests/compat/cases.h"
#include "util/macros.h"

#include <linux/io_uring.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE ((size_t)getpagesize())
#define SIZE (16 * PAGE)
#define READ_WRITE (PROT_READ | PROT_WRITE)

static char *map(size_t length, int flags, int fd)
{
    char *memory = mmap(NULL, length, READ_WRITE, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);

    assert_ptr_not_equal(memory, MAP_FAILED);
    return memory;
}

static struct ibv_mr *register_memory(void *address, size_t length, unsigned access)
{
    struct ibv_mr *mr = ibv_reg_mr(pair.pd, address, length, access);

    assert_non_null(mr);
    return mr;
}

static enum ibv_wc_status copy(const struct ibv_mr *to_mr, void *to, const struct ibv_mr *from_mr,
                               void *from, size_t length)
{
    struct ibv_sge source;
    struct ibv_send_wr request = loopback_write(&pair, &source, 0), *bad;

    source = (struct ibv_sge){(uintptr_t)from, length, from_mr->lkey};
    request.wr.rdma.remote_addr = (uintptr_t)to;
    request.wr.rdma.rkey = to_mr->rkey;
    assert_int_equal(ibv_post_send(pair.sender, &request, &bad), 0);
    return loopback_wait(&pair).status;
}

static size_t count_of(char value, const char *bytes, size_t length)
{
    size_t count = 0;

    for (size_t i = 0; i < length; i++)
        count += bytes[i] == value;
    return count;
}

/* By an RDMA write of `length` sevens. */
static void write_sevens(const struct ibv_mr *mr, size_t length)
{
    char *sevens = memset(malloc(length), 7, length);
    struct ibv_mr *source = register_memory(sevens, length, 0);

    assert_int_equal(copy(mr, mr->addr, source, sevens, length), IBV_WC_SUCCESS);
    assert_int_equal(ibv_dereg_mr(source), 0);
    free(sevens);
}

static void fill_through_region(char *bytes)
{
    struct ibv_mr *mr = register_memory(bytes, SIZE, WRITABLE);

    write_sevens(mr, SIZE);
    assert_int_equal(count_of(7, bytes, SIZE), SIZE);
    assert_int_equal(ibv_dereg_mr(mr), 0);
}

static void shared_anonymous_memory(void **state)
{
    fill_through_region(map(SIZE, MAP_SHARED, -1));
}

static void fill_file(int file)
{
    char last = 0;

    assert_int_equal(ftruncate(file, SIZE), 0);
    fill_through_region(map(SIZE, MAP_SHARED, file));
    assert_int_equal(pread(file, &last, 1, SIZE - 1), 1);
    assert_int_equal(last, 7);
    close(file);
}

static void shared_files_show_the_write(void **state)
{
    fill_file(memfd_create("pool", 0));
    fill_file(fileno(tmpfile()));
}

static void system_v_segment(void **state)
{
    int id = shmget(IPC_PRIVATE, SIZE, 0600);
    char *first = shmat(id, NULL, 0), *second = shmat(id, NULL, 0);

    assert_int_equal(shmctl(id, IPC_RMID, NULL), 0);
    fill_through_region(first);
    assert_int_equal(count_of(7, second, SIZE), SIZE);
}

/* A storage server's buffer is both a fixed buffer of io_uring and a region. */
static void io_uring_keeps_its_fixed_buffer(void **state)
{
    struct io_uring_params params = {0};
    int ring = (int)syscall(SYS_io_uring_setup, 4, &params), file = memfd_create("disk", 0);
    char *buffer = map(PAGE, MAP_PRIVATE, -1), *queues;
    struct io_uring_sqe *entry;
    struct ibv_mr *mr;

    if (ring < 0 && (errno == EPERM || errno == ENOSYS))
        skip();
    queues = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    entry = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
    assert_int_equal(write(file, "block", 6), 6);
    assert_int_equal(syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS,
                             &(struct iovec){buffer, PAGE}, 1),
                     0);
    mr = register_memory(buffer, PAGE, WRITABLE);
    *entry = (struct io_uring_sqe){
        .opcode = IORING_OP_READ_FIXED, .fd = file, .addr = (uintptr_t)buffer, .len = 6};
    *(unsigned *)(queues + params.sq_off.tail) = 1;
    assert_int_equal(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0), 1);
    assert_string_equal(buffer, "block");
    assert_int_equal(ibv_dereg_mr(mr), 0);
    close(ring);
    close(file);
}

/* Returns other than NULL if its wait was interrupted. */
static void *wait_in_epoll(void *poller)
{
    return epoll_wait(*(int *)poller, &(struct epoll_event){0}, 1, -1) == 1 ? NULL : poller;
}

static void other_threads_are_not_interrupted(void **state)
{
    int poller = epoll_create1(0), ends[2];
    pthread_t thread;
    void *interrupted;

    assert_int_equal(pipe(ends), 0);
    epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){.events = EPOLLIN});
    assert_int_equal(pthread_create(&thread, NULL, wait_in_epoll, &poller), 0);
    for (int i = 0; i < 10; i++) {
        char *bytes = malloc(SIZE);

        usleep(2000);
        fill_through_region(bytes);
        free(bytes);
    }
    close(ends[1]);
    assert_int_equal(pthread_join(thread, &interrupted), 0);
    assert_null(interrupted);
}

/* Allocators discard freed pages that a registration cache still holds, and count on zeros. */
static void discarded_pages_are_zero(void **state)
{
    char *pages = map(SIZE, MAP_PRIVATE, -1);
    struct ibv_mr *mr = register_memory(pages, SIZE, WRITABLE);

    write_sevens(mr, SIZE);
    assert_int_equal(madvise(pages, SIZE, MADV_DONTNEED), 0);
    assert_int_equal(count_of(0, pages, SIZE), SIZE);
    expect_write(mr, (uintptr_t)pages, pages);
    assert_int_equal(ibv_dereg_mr(mr), 0);
}

static void registration_touches_no_page(void **state)
{
    static unsigned char resident[65536];
    size_t length = sizeof(resident) * PAGE;
    char *pages = map(length, MAP_PRIVATE | MAP_NORESERVE, -1);
    struct ibv_mr *mr = register_memory(pages, length, WRITABLE);

    assert_int_equal(mincore(pages, length, resident), 0);
    assert_int_equal(count_of(0, (char *)resident, sizeof(resident)), sizeof(resident));
    /* The kernel refuses this for locked or shared pages. */
    assert_int_equal(madvise(pages, length, MADV_FREE), 0);
    assert_int_equal(ibv_dereg_mr(mr), 0);
    munmap(pages, length);
}

static void a_child_sees_none_of_the_parents_traffic(void **state)
{
    char *pages = map(SIZE, MAP_PRIVATE, -1);
    struct ibv_mr *mr = register_memory(memset(pages, 1, SIZE), SIZE, WRITABLE);
    int ends[2], status;
    pid_t child;

    assert_int_equal(pipe(ends), 0);
    child = fork();
    if (child == 0)
        _exit(read(ends[0], &status, 1) != 1 || count_of(1, pages, SIZE) != SIZE);
    write_sevens(mr, SIZE);
    assert_int_equal(write(ends[1], "", 1), 1);
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_int_equal(count_of(7, pages, SIZE), SIZE);
    assert_int_equal(ibv_dereg_mr(mr), 0);
}

static void unmapped_parts_drop_writes_and_read_as_zeros(void **state)
{
    char *pages = map(SIZE, MAP_PRIVATE, -1), *back = memset(map(SIZE, MAP_PRIVATE, -1), 1, SIZE);
    struct ibv_mr *mr = register_memory(pages, SIZE, WRITABLE);
    struct ibv_mr *back_mr = register_memory(back, SIZE, WRITABLE);

    munmap(pages + PAGE, PAGE);
    assert_int_equal(copy(mr, pages, back_mr, back, SIZE), IBV_WC_SUCCESS);
    assert_int_equal(count_of(1, pages, PAGE), PAGE);
    assert_int_equal(count_of(1, pages + 2 * PAGE, SIZE - 2 * PAGE), SIZE - 2 * PAGE);
    assert_int_equal(copy(back_mr, back + 8, mr, pages + 8, SIZE - 8), IBV_WC_SUCCESS);
    assert_int_equal(count_of(0, back + PAGE, PAGE), PAGE);
    assert_int_equal(count_of(1, back, SIZE), SIZE - PAGE);
    assert_int_equal(ibv_dereg_mr(mr), 0);
    assert_int_equal(ibv_dereg_mr(back_mr), 0);
}

static void what_a_card_could_not_pin_is_refused(void **state)
{
    int file = memfd_create("short", 0);
    char *pages = map(3 * PAGE, MAP_PRIVATE, -1), *past_end = map(2 * PAGE, MAP_SHARED, file);

    assert_int_equal(ftruncate(file, PAGE), 0);
    assert_null_with(ibv_reg_mr(pair.pd, past_end, 2 * PAGE, 0), EFAULT);
    mprotect(pages + PAGE, PAGE, PROT_READ);
    assert_int_equal(ibv_dereg_mr(register_memory(pages, 3 * PAGE, IBV_ACCESS_REMOTE_READ)), 0);
    assert_null_with(ibv_reg_mr(pair.pd, pages, 3 * PAGE, WRITABLE), EFAULT);
    mprotect(pages + PAGE, PAGE, PROT_NONE);
    assert_null_with(ibv_reg_mr(pair.pd, pages, 3 * PAGE, 0), EFAULT);
    munmap(pages + PAGE, PAGE);
    assert_null_with(ibv_reg_mr(pair.pd, pages, 3 * PAGE, 0), EFAULT);
    assert_null_with(ibv_reg_mr(pair.pd, pages, PAGE + 1, 0), EFAULT);
    assert_null_with(ibv_reg_mr(pair.pd, pages, SIZE_MAX, 0), EINVAL);
    assert_null_with(ibv_reg_mr_iova(pair.pd, pages, 8, 1, 0), EINVAL);
}

static void overlapping_ranges_move_as_with_memmove(void **state)
{
    const size_t count = 200000;
    uint32_t *words = (uint32_t *)map((count + 1) * sizeof(*words), MAP_PRIVATE, -1);
    struct ibv_mr *mr = register_memory(words, (count + 1) * sizeof(*words), WRITABLE);

    for (size_t i = 0; i < count; i++)
        words[i] = i;
    assert_int_equal(copy(mr, words + 1, mr, words, count * sizeof(*words)), IBV_WC_SUCCESS);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(words[i + 1], i);
    assert_int_equal(ibv_dereg_mr(mr), 0);
}

static void on_demand_paging_is_offered(void **state)
{
    struct ibv_device_attr_ex attr;

    assert_int_equal(ibv_query_device_ex(pair.context, NULL, &attr), 0);
    assert_int_equal(attr.odp_caps.general_caps, IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT);
    assert_true(attr.odp_caps.per_transport_caps.rc_odp_caps & IBV_ODP_SUPPORT_ATOMIC);
    assert_true(attr.odp_caps.per_transport_caps.ud_odp_caps & IBV_ODP_SUPPORT_RECV);
    assert_true(attr.xrc_odp_caps & IBV_ODP_SUPPORT_SRQ_RECV);
}

static void on_demand_region_follows_what_is_mapped(void **state)
{
    char *page = map(PAGE, MAP_PRIVATE, -1);
    struct ibv_sge range = {(uintptr_t)page, PAGE, pair.mr->lkey};
    struct ibv_mr *mr;

    mprotect(page, PAGE, PROT_NONE);
    mr = register_memory(page, PAGE, WRITABLE | IBV_ACCESS_ON_DEMAND);
    assert_int_equal(ibv_advise_mr(pair.pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &range, 1), EFAULT);
    range.lkey = mr->lkey;
    assert_int_equal(ibv_advise_mr(pair.pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, 0, &range, 1), 0);
    assert_ptr_equal(mmap(page, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
                     page);
    expect_write(mr, (uintptr_t)page, page);
    munmap(page, PAGE);
    assert_int_equal(copy(mr, page, pair.mr, pair.memory, 8), IBV_WC_REM_ACCESS_ERR);
    assert_int_equal(ibv_dereg_mr(mr), 0);
}

static void implicit_region_covers_all_memory(void **state)
{
    struct ibv_mr *mr = register_memory(NULL, SIZE_MAX, WRITABLE | IBV_ACCESS_ON_DEMAND);
    char on_stack[8] = "", *later = strcpy(map(PAGE, MAP_PRIVATE, -1), "verbs");

    assert_int_equal(copy(mr, on_stack, mr, later, 6), IBV_WC_SUCCESS);
    assert_string_equal(on_stack, "verbs");
    assert_int_equal(copy(mr, on_stack, mr, (void *)(UINTPTR_MAX - 99), 6), IBV_WC_LOC_PROT_ERR);
    assert_string_equal(on_stack, "verbs");
    assert_int_equal(ibv_dereg_mr(mr), 0);
}

static void an_empty_region_grants_nothing(void **state)
{
    struct ibv_mr *mr = register_memory(pair.memory, 0, WRITABLE);

    assert_int_equal(ibv_dereg_mr(register_memory(NULL, 0, 0)), 0);
    assert_int_equal(copy(mr, pair.memory, mr, pair.memory, 0), IBV_WC_SUCCESS);
    assert_int_equal(copy(mr, pair.memory, pair.mr, pair.memory, 1), IBV_WC_REM_ACCESS_ERR);
    assert_int_equal(ibv_dereg_mr(mr), 0);
}

static void registering_again_keeps_the_keys(void **state)
{
    char first[8] = "", second[8] = "";
    struct ibv_mr *mr = register_memory(first, 8, IBV_ACCESS_LOCAL_WRITE), old = *mr;

    assert_int_equal(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, WRITABLE), 0);
    expect_write(&old, (uintptr_t)first, first);
    assert_int_equal(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, second, 8, 0), 0);
    expect_write(&old, (uintptr_t)second, second);
    assert_true(mr->lkey == old.lkey && mr->rkey == old.rkey);
    assert_int_equal(copy(&old, first, pair.mr, pair.memory, 1), IBV_WC_REM_ACCESS_ERR);
    assert_int_equal(ibv_dereg_mr(mr), 0);
}

/* It cannot open its own memory. It needs a connection of its own, and so a process. */
static void a_process_that_is_not_dumpable_moves_its_pages(void **state)
{
    pid_t child = fork();
    int status;

    if (child == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", true);
        prctl(PR_SET_DUMPABLE, 0);
        loopback_open(&pair);
        fill_through_region(map(SIZE, MAP_PRIVATE, -1));
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

/* The bytes are read from this process's memory, so they must go before it does. */
static void writes_that_are_posted_just_before_exit_arrive(void **state)
{
    char *shared = map(PAGE, MAP_SHARED, -1);

    fflush(NULL);
    for (int round = 1; round <= 10; round++) {
        pid_t child = fork();

        if (child == 0) {
            struct ibv_sge source;
            struct ibv_send_wr request, *bad;

            loopback_open(&pair);
            request = loopback_write(&pair, &source, 0);
            request.wr.rdma.rkey = register_memory(shared, PAGE, WRITABLE)->rkey;
            pair.memory[0] = (char)round;
            usleep(1000); /* for the daemon to fall asleep */
            for (int i = 0; i < LOOPBACK_DEPTH; i++) {
                request.wr.rdma.remote_addr = (uintptr_t)shared + i;
                ibv_post_send(pair.sender, &request, &bad);
            }
            exit(0);
        }
        assert_int_equal(waitpid(child, NULL, 0), child);
        assert_int_equal(count_of((char)round, shared, PAGE), LOOPBACK_DEPTH);
    }
}

static void exit_on_signal(int number)
{
    exit(0); /* NOLINT(bugprone-signal-handler): programs do this */
}

static void a_signal_handler_can_exit_during_a_request(void **state)
{
    fflush(NULL);
    for (int round = 1; round <= 20; round++) {
        pid_t child = fork();
        int status;

        if (child == 0) {
            struct ibv_port_attr port;

            loopback_open(&pair);
            signal(SIGALRM, exit_on_signal);
            ualarm(500 + 37 * round, 0);
            for (;;)
                ibv_query_port(pair.context, 1, &port);
        }
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(status, 0);
    }
}

/* Only a private daemon can tell. */
static void private_on_demand_region_heeds_protection(void **state)
{
    static const char constant[] = "constant";
    struct ibv_mr *mr = register_memory(NULL, SIZE_MAX, WRITABLE | IBV_ACCESS_ON_DEMAND);

    assert_int_equal(copy(mr, (char *)constant, pair.mr, pair.memory, 1), IBV_WC_REM_ACCESS_ERR);
    assert_int_equal(*(const volatile char *)constant, 'c');
    assert_int_equal(ibv_dereg_mr(mr), 0);
}

/* Arguments: a pattern of the tests to run, and one of those to leave out. */
int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(shared_anonymous_memory),
        CASE(shared_files_show_the_write),
        CASE(system_v_segment),
        CASE(io_uring_keeps_its_fixed_buffer),
        CASE(other_threads_are_not_interrupted),
        CASE(discarded_pages_are_zero),
        CASE(registration_touches_no_page),
        CASE(a_child_sees_none_of_the_parents_traffic),
        CASE(unmapped_parts_drop_writes_and_read_as_zeros),
        CASE(what_a_card_could_not_pin_is_refused),
        CASE(overlapping_ranges_move_as_with_memmove),
        CASE(on_demand_paging_is_offered),
        CASE(on_demand_region_follows_what_is_mapped),
        CASE(implicit_region_covers_all_memory),
        CASE(an_empty_region_grants_nothing),
        CASE(registering_again_keeps_the_keys),
        CASE(a_process_that_is_not_dumpable_moves_its_pages),
        CASE(writes_that_are_posted_just_before_exit_arrive),
        CASE(a_signal_handler_can_exit_during_a_request),
        CASE(private_on_demand_region_heeds_protection),
    };

    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    if (argc > 2)
        cmocka_set_skip_filter(argv[2]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
