/*
 * Stands in for libibverbs and one device. It records what it is asked, fails when told to, and
 * completes only what a test completes.
 */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

#define DOUBLE_CAPACITY 128
#define DOUBLE_SRQ_NUMBER 0x5151
#define DOUBLE_TIMESTAMP 123456

struct recorded_work {
    struct ibv_send_wr send; /* of a receive, only wr_id and num_sge */
    struct ibv_sge sges[4];
    char inline_data[64];
    uint32_t old_rkey; /* of a bind */
    bool has_mr;       /* of a bind */
};

struct verbs_double {
    /* What a test sets. */
    struct ibv_device device;
    int device_count;
    struct ibv_device_attr_ex attributes;
    enum ibv_qp_state qp_state;
    const char *failing; /* this call fails once... */
    int failing_return;  /* ...with this, or NULL... */
    int failing_errno;   /* ...and sets errno to this, unless 0 */
    uint64_t refused_id; /* posting refuses this wr_id... */
    int refusals;        /* ...so many times */
    struct ibv_wc completions[DOUBLE_CAPACITY];
    unsigned completion_count, completions_read;
    struct ibv_async_event events[4];
    unsigned event_count, events_read;
    struct ibv_cq *notified_cq;
    int no_event_errno;

    /* What it looks at. */
    char calls[4096]; /* their names, each followed by a space */
    int live_objects, unacknowledged;
    struct recorded_work work[DOUBLE_CAPACITY];
    unsigned work_count;
    struct ibv_xrcd_init_attr xrcd_attr;
    struct ibv_srq_init_attr_ex srq_attr;
    struct ibv_qp_init_attr_ex qp_attr;
    struct ibv_qp_open_attr open_attr;
    uint64_t iova;
    unsigned access;
    /* The first of its kind, and the latest. */
    struct ibv_mr *first_mr;
    struct ibv_pd *pd;
    struct ibv_xrcd *xrcd;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;

    uint32_t last_number;
    void *lost[8]; /* objects whose destruction failed with EIO */
    unsigned lost_count;
};

extern struct verbs_double verbs;

/* Records a call and returns what it is to fail with, or 0. */
int double_call(const char *name);
void *double_create(const char *name, size_t size);
int double_destroy(const char *name, void *object);
void double_set_queue_operations(struct verbs_context *context);
