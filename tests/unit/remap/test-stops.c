/* A threaded program is stopped and continued from outside while its pages move. */
#include "tests/unit/remap/support.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define STOPS 150
#define STORM_CYCLES 40
#define DEADLINE_NS (20 * NS_PER_S)
/* Long enough that a thread which runs too early writes between the copy and the replacement. */
#define LENGTH MIB

static struct progress {
    atomic_int cycles, finish;
} * progress;

static void *count(void *argument)
{
    volatile uint64_t *counter = argument;

    for (uint64_t expected = *counter; !progress->finish; expected++)
        REQUIRE((*counter)++ == expected);
    return NULL;
}

/* In a process group of its own, as a shell starts it. */
static pid_t start_program(void)
{
    pid_t child;

    *progress = (struct progress){0};
    child = fork();
    if (child == 0) {
        uint8_t *bytes = memset(map_private(LENGTH), 1, LENGTH);
        pthread_t thread;

        REQUIRE(setpgid(0, 0) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
        signal(SIGTSTP, SIG_DFL);
        REQUIRE(pthread_create(&thread, NULL, count, bytes) == 0);
        for (; !progress->finish; progress->cycles++) {
            struct region region = region_open(bytes, LENGTH);

            region_close(&region);
        }
        _exit(pthread_join(thread, NULL));
    }
    wait_for(&progress->cycles, 1);
    return child;
}

static void finish_program(pid_t child)
{
    progress->finish = 1;
    assert_int_equal(status_of(child), 0);
}

static void a_storm_loses_no_write(void **state)
{
    uint64_t deadline = monotonic_ns() + DEADLINE_NS;
    pid_t child = start_program();

    for (unsigned i = 0; progress->cycles < STORM_CYCLES; i++) {
        assert_int_equal(waitpid(child, NULL, WNOHANG), 0);
        assert_true(monotonic_ns() < deadline);
        kill(i % 2 ? child : -child, SIGSTOP);
        usleep(i % 5 * 20);
        kill(i % 2 ? child : -child, SIGCONT);
        usleep(i % 7 * 40);
    }
    finish_program(child);
}

static void every_stop_takes_effect(void **state)
{
    pid_t child = start_program();

    for (unsigned i = 0; i < STOPS; i++) {
        uint64_t deadline = monotonic_ns() + DEADLINE_NS;
        int signal = i % 2 ? SIGSTOP : SIGTSTP, status, cycles;
        pid_t target = i / 2 % 2 ? child : -child;

        usleep(i % 11 * 150);
        kill(target, signal);
        while (waitpid(child, &status, WUNTRACED | WNOHANG) == 0) {
            assert_true(monotonic_ns() < deadline);
            usleep(100);
        }
        assert_int_equal(status, W_STOPCODE(signal));
        cycles = progress->cycles;
        usleep(2000);
        assert_int_equal(progress->cycles, cycles);
        assert_int_equal(waitpid(child, &status, WCONTINUED | WNOHANG), 0);
        kill(target, SIGCONT);
    }
    finish_program(child);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_storm_loses_no_write),
        cmocka_unit_test(every_stop_takes_effect),
    };

    progress = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return run_twice(tests, ARRAY_SIZE(tests));
}
