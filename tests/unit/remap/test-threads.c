/* Other threads go on using the bytes beside a region while its pages move. */
#include "tests/unit/remap/support.h"

#include <dlfcn.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define ROUNDS 60

struct neighbour {
    atomic_int started, stop;
    uint64_t counter;
    uint8_t region[64];
};

static struct neighbour in_data = {.counter = 1};
static atomic_int signals_seen;

static void cycle(void *address, size_t length, unsigned rounds)
{
    for (unsigned i = 0; i < rounds; i++) {
        struct region region = region_open(address, length);

        assert_shared(&region, i);
        region_close(&region);
    }
}

static void *count_with_signals_blocked(void *argument)
{
    struct neighbour *neighbour = argument;
    volatile uint64_t *counter = &neighbour->counter;
    sigset_t all;

    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    neighbour->started = 1;
    for (uint64_t expected = *counter; !neighbour->stop; expected++)
        REQUIRE((*counter)++ == expected);
    return NULL;
}

static void *count_through_a_pipe(void *argument)
{
    struct neighbour *neighbour = argument;
    int ends[2];

    REQUIRE(pipe(ends) == 0);
    neighbour->started = 1;
    for (uint64_t value = 0; !neighbour->stop; value++) {
        REQUIRE(write(ends[1], &value, sizeof(value)) == sizeof(value));
        REQUIRE(read(ends[0], &neighbour->counter, sizeof(value)) == sizeof(value));
        REQUIRE(neighbour->counter == value);
    }
    close(ends[0]);
    close(ends[1]);
    return NULL;
}

static void *start_threads(void *argument)
{
    struct neighbour *neighbour = argument;

    neighbour->started = 1;
    while (!neighbour->stop) {
        struct neighbour brief = {.stop = 1};
        pthread_t thread;

        REQUIRE(pthread_create(&thread, NULL, count_with_signals_blocked, &brief) == 0);
        REQUIRE(pthread_join(thread, NULL) == 0);
    }
    return NULL;
}

static void cycle_beside(struct neighbour *neighbour, void *(*work)(void *))
{
    pthread_t thread;

    neighbour->started = neighbour->stop = 0;
    assert_int_equal(pthread_create(&thread, NULL, work, neighbour), 0);
    wait_for(&neighbour->started, 1);
    cycle(neighbour->region, sizeof(neighbour->region), ROUNDS);
    neighbour->stop = 1;
    assert_int_equal(pthread_join(thread, NULL), 0);
}

static void no_write_is_lost(void **state)
{
    struct neighbour on_stack = {0}, *on_heap = calloc(1, sizeof(*on_heap));

    cycle_beside(on_heap, count_with_signals_blocked);
    cycle_beside(&on_stack, count_with_signals_blocked);
    cycle_beside(&in_data, count_with_signals_blocked);
    free(on_heap);
}

static void system_calls_on_the_page_succeed(void **state)
{
    struct neighbour *neighbour = calloc(1, sizeof(*neighbour));

    cycle_beside(neighbour, count_through_a_pipe);
    free(neighbour);
}

static void threads_come_and_go(void **state)
{
    cycle_beside(&in_data, start_threads);
}

static void *run_on_own_stack(void *argument)
{
    struct neighbour neighbour = {0};

    atomic_store((struct neighbour * _Atomic *)argument, &neighbour);
    return count_with_signals_blocked(&neighbour);
}

static void stack_of_a_running_thread(void **state)
{
    struct neighbour *_Atomic neighbour = NULL;
    pthread_t thread;

    assert_int_equal(pthread_create(&thread, NULL, run_on_own_stack, &neighbour), 0);
    while (!neighbour)
        usleep(100);
    cycle(neighbour->region, sizeof(neighbour->region), ROUNDS);
    neighbour->stop = 1;
    assert_int_equal(pthread_join(thread, NULL), 0);
}

struct sleeper {
    sem_t semaphore;
    atomic_int wakes;
    uint8_t region[8];
};

static void *sleep_twice(void *argument)
{
    struct sleeper *sleeper = argument;

    for (int i = 0; i < 2; i++) {
        REQUIRE(sem_wait(&sleeper->semaphore) == 0);
        sleeper->wakes++;
    }
    return NULL;
}

static void futex_sleepers_are_woken(void **state)
{
    for (int process_shared = 0; process_shared < 2; process_shared++) {
        struct sleeper *sleeper = (struct sleeper *)map_private(PAGE);
        struct region region;
        pthread_t thread;

        sem_init(&sleeper->semaphore, process_shared, 0);
        assert_int_equal(pthread_create(&thread, NULL, sleep_twice, sleeper), 0);
        usleep(20000);
        region = region_open(sleeper->region, sizeof(sleeper->region));
        sem_post(&sleeper->semaphore);
        wait_for(&sleeper->wakes, 1);
        usleep(20000);
        region_close(&region);
        sem_post(&sleeper->semaphore);
        wait_for(&sleeper->wakes, 2);
        pthread_join(thread, NULL);
        munmap(sleeper, PAGE);
    }
}

/* pthread_join() sleeps on a futex in the thread block. */
static void *exit_with_thread_block_held(void *unused)
{
    struct remap_error error;
    struct remap_hold *hold;

    usleep(20000);
    REQUIRE(remap_range((void *)pthread_self(), 1024, true, false, &hold, &error) == 0);
    return hold;
}

static void thread_with_a_held_block_is_joined(void **state)
{
    pthread_t thread;
    void *hold;

    assert_int_equal(pthread_create(&thread, NULL, exit_with_thread_block_held, NULL), 0);
    assert_int_equal(pthread_join(thread, &hold), 0);
    remap_release(hold);
}

static void *allocate_and_share(void *unused)
{
    for (unsigned i = 0; i < ROUNDS; i++) {
        size_t length = 1 + i * 997 % 9000;
        uint8_t *bytes = malloc(length);
        struct region region = region_open(bytes, length);

        memset(region.remote, i, length);
        if (i % 2)
            region_close(&region);
        REQUIRE(is_filled(bytes, i, length));
        free(bytes);
        if (i % 2 == 0)
            region_close(&region);
    }
    return NULL;
}

static void threads_register_at_once(void **state)
{
    pthread_t threads[4];

    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, allocate_and_share, NULL), 0);
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        assert_int_equal(pthread_join(threads[i], NULL), 0);
    assert_int_equal(stored_bytes(), 0);
}

static void note_signal(int signal)
{
    signals_seen++;
}

static void pauses_go_unnoticed(void **state)
{
    pid_t child = fork();
    int status;

    if (child == 0) {
        signal(SIGCONT, note_signal);
        signal(SIGCHLD, note_signal);
        signal(SIGSEGV, note_signal);
        cycle_beside(&in_data, count_through_a_pipe);
        REQUIRE(signals_seen == 0);
        REQUIRE(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
        _exit(0);
    }
    /* As a shell waits. */
    assert_int_equal(waitpid(child, &status, WUNTRACED), child);
    assert_int_equal(status, 0);
}

static void *sleep_until_told(void *unused)
{
    while (!in_data.stop)
        usleep(1000);
    return NULL;
}

static void change_ids_between_pauses(void)
{
    pthread_t thread;

    in_data.stop = 0;
    REQUIRE(pthread_create(&thread, NULL, sleep_until_told, NULL) == 0);
    cycle(in_data.region, sizeof(in_data.region), 2);
    REQUIRE(setuid(getuid()) == 0);
    cycle(in_data.region, sizeof(in_data.region), 2);
    in_data.stop = 1;
    REQUIRE(pthread_join(thread, NULL) == 0);
}

/* glibc does that with the signal that a pause borrows. */
static void threads_still_change_ids(void **state)
{
    run_in_child(change_ids_between_pauses);
}

static void *outlive_main_thread(void *main_thread)
{
    /* libc's own: newer sanitizers abort at a join of the main thread after fork(). */
    int (*join)(pthread_t, void **) = dlsym(dlopen("libc.so.6", RTLD_NOW), "pthread_join");

    REQUIRE(join((pthread_t)main_thread, NULL) == 0);
    allocate_and_share(NULL);
    _exit(stored_bytes() != 0);
}

static void main_thread_may_have_exited(void **state)
{
    pid_t child = fork();
    pthread_t thread;

    if (child == 0) {
        REQUIRE(pthread_create(&thread, NULL, outlive_main_thread, (void *)pthread_self()) == 0);
        syscall(SYS_exit, 0);
    }
    assert_int_equal(status_of(child), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_write_is_lost),
        cmocka_unit_test(system_calls_on_the_page_succeed),
        cmocka_unit_test(threads_come_and_go),
        cmocka_unit_test(stack_of_a_running_thread),
        cmocka_unit_test(futex_sleepers_are_woken),
        cmocka_unit_test(thread_with_a_held_block_is_joined),
        cmocka_unit_test(threads_register_at_once),
        cmocka_unit_test(pauses_go_unnoticed),
        cmocka_unit_test(threads_still_change_ids),
        cmocka_unit_test(main_thread_may_have_exited),
    };

    return run_twice(tests, ARRAY_SIZE(tests));
}
