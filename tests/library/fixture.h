/* What the library's test programs share. */
#pragma once

#include "util/macros.h"

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <verbsd_options.h>

#include <cmocka.h>

#define DEADLINE_MS 30000
#define BUFFER_SIZE (1U << 20)

void expect_result(int result, int expected, const char *words, const char *file, int line);

/* For the main thread: the call gives 0, or this errno and a sentence that has `words`. */
#define expect_ok(call) expect_result(call, 0, "", __FILE__, __LINE__)
#define expect_error(call, error, words) expect_result(call, -(error), words, __FILE__, __LINE__)

/* For other threads and for children, where cmocka cannot report: it ends the process. */
void require_or_exit(bool condition, const char *text, int line);
#define require(condition) require_or_exit(condition, #condition, __LINE__)

/* A connection with a registered buffer. */
struct client {
    struct verbsd *verbsd;
    verbsd_context context;
    verbsd_pd pd;
    verbsd_buffer buffer;
    verbsd_mr mr;
};

/* An RC QP that is connected to itself, and its CQ. */
struct loop {
    verbsd_cq cq;
    verbsd_qp qp;
};

void client_open(struct client *client);
void client_open_with(struct client *client, const struct verbsd_options *options);
void client_close(struct client *client);
/* These give a `struct client` as the state. */
int client_setup(void **state);
int client_teardown(void **state);
#define client_test(function)                                                                      \
    cmocka_unit_test_setup_teardown(function, client_setup, client_teardown)

int connect_to_itself(const struct client *client, verbsd_qp qp);
/* Makes the CQ too, unless `loop` has one. */
int loop_open(const struct client *client, uint32_t depth, struct loop *loop);
/* A signaled, inline write of `value`, which is its wr_id too, to the start of the buffer. */
int post_write(const struct client *client, verbsd_qp qp, uint64_t value);
/* Returns when the daemon has answered all that came before. */
void round_trip(const struct client *client);

int count_descriptors(void);
/* Over all mappings of rings. */
size_t resident_ring_bytes(void);
void wait_until_stopped(pid_t process);
