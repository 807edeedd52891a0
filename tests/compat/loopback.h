/* Two connected RC QPs in one process, by plain libibverbs calls that cmocka checks. */
#pragma once

#include <infiniband/verbs.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#include <cmocka.h>

#define LOOPBACK_BYTES 4096
#define LOOPBACK_DEPTH 32

struct loopback {
    struct ibv_context *context;
    struct ibv_pd *pd;
    char *memory;
    struct ibv_mr *mr;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq; /* its cq_context is this struct */
    struct ibv_qp *sender, *receiver;
};

/* The device that $VERBSD_TEST_DEVICE names, or else soft0. */
struct ibv_context *open_test_device(void);

void loopback_open(struct loopback *loopback);
/* Destroys the members that are not NULL. */
void loopback_close(struct loopback *loopback);

/* A signaled write from the start of the memory to `offset`. It points to *source. */
struct ibv_send_wr loopback_write(const struct loopback *loopback, struct ibv_sge *source,
                                  size_t offset);
/* Posts such a write, of one byte. */
void loopback_post_write(const struct loopback *loopback, size_t offset);
struct ibv_wc loopback_wait(const struct loopback *loopback);
