/*
 * The libibverbs backend's objects, and what its files ask of each other. Each file uses only those
 * that are named before it below; qp.c and device.c come last.
 *
 * A provider runs inside the daemon and believes what it is given. So it only ever sees work that
 * was built here from checked values. A bad work request is replaced by a substitute, which the
 * device is sure to fail in its turn, and is tracked so that its completion gets the true status.
 */
#pragma once

#include "daemon/base/keymap.h"
#include "daemon/device/device.h"
#include "daemon/device/ibverbs/driver.h"
#include "proto/handle.h"
#include "proto/work.h"
#include "util/list.h"

#include <pthread.h>

/* One call of ibv_post_send() takes at most this much. */
#define BATCH_REQUESTS 32
#define BATCH_SGES 128
#define BATCH_INLINE_BYTES 4096

/* Every attribute up to IBV_QP_DEST_QPN. */
#define STANDARD_QP_ATTRIBUTES ((IBV_QP_DEST_QPN << 1) - 1U)
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)

/* The first member of every object, so freeing it frees the object. */
struct ibverbs_object {
    struct list link; /* in context->objects */
    enum kind kind;
    union {
        void *any;
        struct ibv_mw *mw;
        struct ibv_qp *qp;
        struct ibv_ah *ah;
        struct ibv_srq *srq;
        struct ibv_cq *cq;
        struct ibv_mr *mr;
        struct ibv_xrcd *xrcd;
        struct ibv_pd *pd;
    };
};

/* Requests of one QP that wait for ring_send(). */
struct ibverbs_batch {
    struct ibverbs_qp *qp;
    unsigned request_count, sge_count, inline_length;
    struct ibv_send_wr requests[BATCH_REQUESTS];
    struct ibv_sge sges[BATCH_SGES];
    unsigned char inline_data[BATCH_INLINE_BYTES];
};

/* What substitutes name: in a PD that no QP belongs to, so that any use is a protection error. */
struct ibverbs_substitute {
    struct ibv_pd *pd;
    struct ibv_mr *mr;
    /* Made when first needed. */
    struct ibv_ah *ah;
    struct ibv_mw *mw;
};

struct ibverbs_context {
    struct device_context base;
    const struct ibverbs_driver *driver;
    struct ibv_context *verbs;
    struct ibv_comp_channel *channel; /* of all its CQs */
    struct ibv_device_attr_ex attributes;
    struct list objects[KIND_COUNT];
    struct ibverbs_substitute substitute;
    _Atomic bool gone;
    bool told_gone;

    pthread_mutex_t regions_lock; /* workers register while the loop posts */
    struct keymap regions;        /* by lkey */
    struct keymap windows;        /* by index */
    struct keymap qps;            /* by number; XRC targets are left out */
    void *tracked;                /* a tsearch() tree, by wr_id */
    struct ibverbs_batch batch;
};

struct ibverbs_pd {
    struct ibverbs_object object;
    struct device_pd base;
};

struct ibverbs_mr {
    struct ibverbs_object object;
    struct device_mr base;
    const struct ibv_pd *pd; /* the loop must not look in `object`, which a worker releases */
    uint64_t iova, length;
    unsigned access;
};

/* `object.mw->rkey` and `bound` assume that the work posted so far succeeds. */
struct ibverbs_mw {
    struct ibverbs_object object;
    struct device_mw base;
    uint32_t index; /* the rkey without its low byte */
    bool bound;
    struct list qp_link; /* type 2: in qp->windows while it may be bound to that QP */
    struct list pending; /* binds and invalidations under way, oldest first */
};

struct ibverbs_cq {
    struct ibverbs_object object;
    struct device_cq base;
    uint64_t fields; /* IBV_WC_EX_WITH_*; with any, `object.cq` is an extended CQ */
    bool armed;
    unsigned spare, hidden; /* entries beyond those asked for, and how many are spoken for */
    struct list refused;    /* requests that the provider would not take in any form */
    struct list reported;   /* requests whose reasons the last poll gave out */
};

struct ibverbs_xrcd {
    struct ibverbs_object object;
    struct device_xrcd base;
};

struct ibverbs_ah {
    struct ibverbs_object object;
    struct device_ah base;
};

/* The tracked work requests of one QP or SRQ. */
struct ibverbs_tracker {
    struct list requests;
    unsigned reasons;
};

struct ibverbs_srq {
    struct ibverbs_object object;
    struct device_srq base;
    struct ibverbs_tracker tracker;
};

struct ibverbs_qp {
    struct ibverbs_object object;
    struct device_qp base;
    struct ibverbs_cq *send_cq;
    enum ibv_qp_state state; /* as last seen */
    unsigned receives;       /* with lazy_flush: no more than are outstanding */
    bool bypassed; /* a send is in send_cq->refused, so later ones go there too, to keep order */
    struct ibverbs_tracker tracker;
    struct list windows;
};

/* A work request whose completion needs more than passing on. */
struct ibverbs_tracked {
    uint64_t wr_id; /* first, as the key of context->tracked */
    struct list link;
    struct ibverbs_tracker *tracker;

    /* Of a bind or an invalidation. */
    struct ibverbs_mw *window;
    struct list window_link;
    struct ibverbs_qp *qp;
    struct ibverbs_cq *hidden_in; /* it was signaled only so that it could be tracked */
    bool binds, was_bound;
    uint32_t previous_rkey;

    /* Of a substitute. */
    enum ibv_wc_status status;
    uint32_t qp_num;
    char reason[];
};

#define context_of(pointer) container_of(pointer, struct ibverbs_context, base)
#define pd_of(pointer) container_of(pointer, struct ibverbs_pd, base)
#define mr_of(pointer) container_of(pointer, struct ibverbs_mr, base)
#define mw_of(pointer) container_of(pointer, struct ibverbs_mw, base)
#define cq_of(pointer) container_of(pointer, struct ibverbs_cq, base)
#define xrcd_of(pointer) container_of(pointer, struct ibverbs_xrcd, base)
#define ah_of(pointer) container_of(pointer, struct ibverbs_ah, base)
#define srq_of(pointer) container_of(pointer, struct ibverbs_srq, base)
#define qp_of(pointer) container_of(pointer, struct ibverbs_qp, base)

/* object.c. Both evaluate a libibverbs call to 0 or a negative errno, whatever its convention. */
#define verbs_status(call) (errno = 0, ibverbs_errno_of(call))
#define verbs_create(result, call) verbs_status(((result) = (call)) ? 0 : -1)
int ibverbs_errno_of(int returned);
/* Writes "DEVICE cannot ACTION: CAUSE" and returns `code`, a negative errno. 0 passes through. */
int ibverbs_explain(const struct device *device, int code, struct error *error, const char *action,
                    ...) __attribute__((format(printf, 4, 5)));
int ibverbs_explain_registration(const struct device *device, int code, uint64_t length,
                                 struct error *error);
void ibverbs_object_add(struct ibverbs_context *context, struct ibverbs_object *object,
                        enum kind kind);
/* Destroys libibverbs' object, if that is still there, and leaves the backend's. */
int ibverbs_object_release(struct ibverbs_context *context, struct ibverbs_object *object,
                           struct error *error);
void ibverbs_object_free(struct ibverbs_object *object);
/* The two above together. */
int ibverbs_object_destroy(struct device_context *context, struct ibverbs_object *object,
                           struct error *error);

/* tracking.c. Without memory nothing is tracked, and the completion keeps the device's status. */
struct ibverbs_tracked *ibverbs_tracked_new(uint64_t wr_id, enum ibv_wc_status status,
                                            const char *reason);
/* `status` is IBV_WC_SUCCESS but for a substitute. */
struct ibverbs_tracked *ibverbs_track(struct ibverbs_context *context,
                                      struct ibverbs_tracker *tracker, uint64_t wr_id,
                                      enum ibv_wc_status status, const char *reason);
/* Stops tracking a request, whose record the caller frees. NULL if it was not tracked. */
struct ibverbs_tracked *ibverbs_untrack(struct ibverbs_context *context, uint64_t wr_id);
void ibverbs_tracker_clear(struct ibverbs_context *context, struct ibverbs_tracker *tracker);
void ibverbs_tracked_free_all(struct list *list);
int ibverbs_substitute_init(struct ibverbs_context *context, struct error *error);
void ibverbs_substitute_deinit(struct ibverbs_substitute *substitute);
struct ibv_sge ibverbs_substitute_sge(const struct ibverbs_context *context, uint32_t length);
/* Overwrites all but wr_id. `sge` lasts as long as the request. False for want of an AH. */
bool ibverbs_substitute_send(struct ibverbs_qp *qp, struct ibv_send_wr *request,
                             struct ibv_sge *sge);

/* memory.c */
int ibverbs_check_range(const struct ibverbs_mr *mr, uint64_t address, uint64_t length,
                        struct error *why);
/* Copies the entries that are not empty and returns how many, or -EFAULT. */
int ibverbs_check_sges(struct ibverbs_context *context, const struct ibv_pd *pd,
                       const struct ibv_sge *sg_list, unsigned count, bool written,
                       struct ibv_sge *checked, struct error *why);

/* window.c. Posts a bind or a local invalidation at once; the batch must be empty. */
enum ibv_wc_status ibverbs_post_window_work(struct ibverbs_qp *qp, const struct device_send_wr *wr,
                                            struct error *why);
void ibverbs_window_work_completed(struct ibverbs_tracked *tracked, bool succeeded);
void ibverbs_window_invalidated(struct ibverbs_context *context, uint32_t rkey);
/* Before the QP's tracker is cleared: takes each bind whose fate is unknown as done. */
void ibverbs_windows_assume_bound(struct ibverbs_qp *qp);
/* Before the QP is destroyed. */
int ibverbs_windows_detach(struct ibverbs_qp *qp, struct error *error);

/* events.c */
void ibverbs_cq_notified(struct ibverbs_cq *cq);
/* After a failed completion: tells the daemon if the device has stopped the QP. */
void ibverbs_qp_check_state(struct ibverbs_qp *qp, const char *reason);
/* Moves the QP to ERR. */
void ibverbs_qp_fail(struct ibverbs_qp *qp, const char *reason);
/* After posting: sees to it that work on a QP in ERR is flushed. */
void ibverbs_qp_posted(struct ibverbs_qp *qp);

/* completion.c. Completes a request that never reached the device, after what the CQ holds. */
void ibverbs_complete_refused(struct ibverbs_qp *qp, uint64_t wr_id, enum ibv_wc_status status,
                              const char *reason);

/* post.c */
void ibverbs_submit_batch(struct ibverbs_context *context);

/* address.c */
int ibverbs_check_port(const struct ibverbs_context *context, uint8_t port, struct error *error);
int ibverbs_check_address(const struct ibverbs_context *context, const struct ibv_ah_attr *attr,
                          struct error *error);
/* For an address that the device refused: fails if it can tell why. */
int ibverbs_explain_address(const struct ibverbs_context *context, const struct ibv_ah_attr *attr,
                            struct error *error);

/* The slots of struct device_ops that device.c takes from the other files, as ibverbs_NAME(). */
#define IBVERBS_OPERATIONS(X)                                                                      \
    X(read_events)                                                                                 \
    X(alloc_pd)                                                                                    \
    X(dealloc_pd)                                                                                  \
    X(reg_mr)                                                                                      \
    X(dereg_mr)                                                                                    \
    X(alloc_mw)                                                                                    \
    X(dealloc_mw)                                                                                  \
    X(create_cq)                                                                                   \
    X(resize_cq)                                                                                   \
    X(destroy_cq)                                                                                  \
    X(poll_cq)                                                                                     \
    X(req_notify_cq)                                                                               \
    X(open_xrcd)                                                                                   \
    X(close_xrcd)                                                                                  \
    X(create_ah)                                                                                   \
    X(destroy_ah)                                                                                  \
    X(create_srq)                                                                                  \
    X(set_srq_limit)                                                                               \
    X(query_srq)                                                                                   \
    X(destroy_srq)                                                                                 \
    X(create_qp)                                                                                   \
    X(open_qp)                                                                                     \
    X(modify_qp)                                                                                   \
    X(query_qp)                                                                                    \
    X(destroy_qp)                                                                                  \
    X(attach_mcast)                                                                                \
    X(detach_mcast)                                                                                \
    X(post_send)                                                                                   \
    X(post_failure)                                                                                \
    X(ring_send)                                                                                   \
    X(post_recv)                                                                                   \
    X(post_srq_recv)

#define DECLARE_OPERATION(name) __typeof__(*((struct device_ops *)0)->name) ibverbs_##name;
IBVERBS_OPERATIONS(DECLARE_OPERATION)
