/*
 * Stands in for libibverbs with one InfiniBand card, whose QPs reach each other. Like mlx4 and
 * mlx5, it leaves unset every field that they leave unset.
 *
 * VERBS_DOUBLE names a folder, without which there is no card. VERBS_DOUBLE_DRIVER is the kernel's
 * driver, mlx5_core by default. The files in the folder are optional, and may change at any time:
 *
 *   ibdev      the card's new name, once a test has renamed card0, its folder in sysfs
 *   slow-CALL  milliseconds that the call takes; CALL is a verb without "ibv_"
 *   fail-CALL  the errno that the call fails with
 *   calls      gains a line for each call: its name, "loop" or "worker", and details
 *
 * Posting, polling and events are not calls in this sense. There are no asynchronous events.
 */
#pragma once

#include "daemon/base/keymap.h"
#include "util/list.h"
#include "util/macros.h"

#include <infiniband/verbs.h>
#include <stdbool.h>

#define CARD_LID 1
#define CARD_MAX_SGE 30

/* A request, which later becomes its own completion. */
struct card_work {
    struct list link;
    struct ibv_send_wr wr; /* of a receive, only wr_id and the SGEs */
    struct ibv_wc wc;
    struct ibv_sge sges[]; /* followed by any inline data */
};

struct card_mr {
    struct ibv_mr verbs;
    uint64_t iova;
    unsigned access;
};

struct card_srq {
    struct ibv_srq verbs;
    struct ibv_srq_attr attr;
    uint32_t number;
    struct list receives;
};

struct card_qp {
    struct ibv_qp verbs;
    struct ibv_qp_attr attr;
    struct list sends, receives;
    struct list waiting_link; /* while its first send waits for a receive */
};

/* One lock guards the tables and every queue. CARD_LOCKED holds it to the end of the block. */
extern struct keymap card_regions, card_qps;
int card_lock(void);
void card_unlock(const int *unused);
#define CARD_LOCKED const int locked __attribute__((cleanup(card_unlock), unused)) = card_lock()

/* control.c. card_call() takes its time, so not under the lock, and returns 0 or an errno. */
bool card_is_mlx4(void);
bool card_read_file(const char *prefix, const char *name, char *text, size_t size);
int card_call(const char *name);
int card_call_with(const char *name, const char *details);
void *card_create(const char *name, size_t size);
int card_destroy(const char *name, void *object);
uint32_t card_new_number(void);

/* cq.c and qp.c */
void card_set_cq_operations(struct verbs_context *context);
void card_set_qp_operations(struct verbs_context *context);
/* Under the lock. The CQ takes over `work`. */
void card_complete(struct ibv_cq *cq, struct card_work *work);
void card_discard_completions(struct ibv_cq *cq, uint32_t qp_num);

/* work.c. The last two need the lock. */
void card_set_work_operations(struct verbs_context *context);
void card_flush(struct card_qp *qp);
void card_free_work(struct list *queue);
