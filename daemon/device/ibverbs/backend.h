/*
 * The libibverbs backend's objects, and what its files ask of each other.
 *
 * A provider runs inside the daemon and believes what it is given. So it only ever sees work that
 * was built here from checked values. A bad request is replaced by a decoy, which the device is
 * sure to fail in its turn, and a note puts the true status and reason on that completion.
 */
#pragma once

#include "daemon/base/keymap.h"
#include "daemon/device/device.h"
#include "util/list.h"

#include <pthread.h>

/* One call of ibv_post_send() takes at most this much. */
#define BATCH_REQUESTS 32
#define BATCH_SGES 128
#define BATCH_INLINE_BYTES 4096

/* Longer entries would set the bit that means "inline" to mlx4 and mlx5. */
#define MAX_SGE_LENGTH 0x7fffffffU
#define MAX_MESSAGE_LENGTH 0x80000000U

#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)

struct ibverbs_driver {
    const char *name;
    const char *unsupported; /* or NULL */
    unsigned mappings_per_context, mappings_per_queue;
    /* Follows the MR pointer of a bind even when the length is 0. */
    bool unbind_needs_mr;
    /* Flushes work posted in ERR only when moved to ERR again, and can enter ERR unannounced. */
    bool lazy_flush;
    /* Cannot destroy a QP that a type 2 window is bound to, nor invalidate a window that is free.
     */
    bool fragile_windows;
    /* Stops retrying earlier sends, for good, as soon as it sees a bad one. */
    bool hasty_errors;
    /* Marks an invalidation with the kernel's flag, which is IBV_WC_IP_CSUM_OK to libibverbs. */
    bool kernel_invalidate_flag;
};

struct ibverbs_device {
    struct device base;
    const struct ibverbs_driver *driver;
    struct ibv_device *verbs;
    struct ibverbs_listing *listing; /* keeps `verbs` alive */
};

/* In an order in which they can be destroyed. */
enum ibverbs_kind {
    IBVERBS_MW,
    IBVERBS_QP,
    IBVERBS_AH,
    IBVERBS_SRQ,
    IBVERBS_CQ,
    IBVERBS_MR,
    IBVERBS_XRCD,
    IBVERBS_PD,
    IBVERBS_KIND_COUNT,
};

/* The first member of every object, so freeing it frees the object. */
struct ibverbs_object {
    struct list link; /* in context->objects */
    enum ibverbs_kind kind;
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

/* In a PD that no QP belongs to, so that any use of them is a protection error. */
struct ibverbs_decoy {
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
    struct list objects[IBVERBS_KIND_COUNT];
    struct ibverbs_decoy decoy;
    _Atomic bool gone;
    bool told_gone;

    pthread_mutex_t regions_lock; /* workers register while the loop posts */
    struct keymap regions;        /* by lkey */
    struct keymap windows;        /* by index */
    struct keymap qps;            /* by number; XRC targets are left out */
    void *notes;                  /* a tsearch() tree, by wr_id */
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
    struct list holder_link; /* type 2: in qp->windows while it may be bound to that QP */
    struct list notes;       /* binds and invalidations under way, oldest first */
};

struct ibverbs_cq {
    struct ibverbs_object object;
    struct device_cq base;
    uint64_t fields; /* IBV_WC_EX_WITH_*; with any, `object.cq` is an extended CQ */
    bool armed;
    unsigned spare, hidden; /* entries beyond those asked for, and how many are spoken for */
    struct list refused;    /* notes of requests that the provider would not take in any form */
    struct list reported;   /* notes whose reasons the last poll gave out */
};

struct ibverbs_xrcd {
    struct ibverbs_object object;
    struct device_xrcd base;
};

struct ibverbs_ah {
    struct ibverbs_object object;
    struct device_ah base;
};

/* The notes about the work on one QP or SRQ. */
struct ibverbs_notebook {
    struct list notes;
    unsigned reasons;
};

struct ibverbs_srq {
    struct ibverbs_object object;
    struct device_srq base;
    struct ibverbs_notebook notebook;
};

struct ibverbs_qp {
    struct ibverbs_object object;
    struct device_qp base;
    struct ibverbs_cq *send_cq;
    enum ibv_qp_state state; /* as last seen */
    unsigned receives;       /* with lazy_flush: no more than are outstanding */
    bool bypassed; /* a send is in send_cq->refused, so later ones go there too, to keep order */
    struct ibverbs_notebook notebook;
    struct list windows;
};

/* What to do when a certain request completes. */
struct ibverbs_note {
    uint64_t wr_id; /* first, as the key of context->notes */
    struct list link;
    struct ibverbs_notebook *notebook;

    /* Of a bind or an invalidation. */
    struct ibverbs_mw *window;
    struct list window_link;
    struct ibverbs_qp *qp;
    struct ibverbs_cq *hidden_in; /* it was signaled only for this note's sake */
    bool binds, was_bound;
    uint32_t previous_rkey;

    /* Of a decoy. */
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

/* driver.c. Writes the driver's name to `name`, even if it is not a known one. */
const struct ibverbs_driver *ibverbs_identify(const struct ibv_device *device, char *name,
                                              size_t size);

/* errors.c. Both evaluate a libibverbs call to 0 or a negative errno, whatever its convention. */
#define verbs_status(call) (errno = 0, ibverbs_errno_of(call))
#define verbs_create(result, call) verbs_status(((result) = (call)) ? 0 : -1)
int ibverbs_errno_of(int returned);
/* Writes "DEVICE cannot ACTION: CAUSE" and returns `code`, a negative errno. 0 passes through. */
int ibverbs_explain(const struct device *device, int code, struct error *error, const char *action,
                    ...) __attribute__((format(printf, 4, 5)));
int ibverbs_explain_registration(const struct device *device, int code, uint64_t length,
                                 struct error *error);

/* object.c */
void ibverbs_object_add(struct ibverbs_context *context, struct ibverbs_object *object,
                        enum ibverbs_kind kind);
/* Destroys libibverbs' object, if that is still there, and leaves the backend's. */
int ibverbs_object_release(struct ibverbs_context *context, struct ibverbs_object *object,
                           struct error *error);
void ibverbs_object_free(struct ibverbs_object *object);
/* The two above together. */
int ibverbs_object_destroy(struct device_context *context, struct ibverbs_object *object,
                           struct error *error);

/* decoy.c */
int ibverbs_decoy_init(struct ibverbs_context *context, struct error *error);
void ibverbs_decoy_deinit(struct ibverbs_decoy *decoy);
struct ibv_sge ibverbs_decoy_sge(const struct ibverbs_context *context, uint32_t length);
/* Overwrites all but wr_id. `sge` lasts as long as the request. False for want of an AH. */
bool ibverbs_decoy_send(struct ibverbs_qp *qp, struct ibv_send_wr *request, struct ibv_sge *sge);

/* note.c. Without memory there is no note, and the completion keeps the device's status. */
struct ibverbs_note *ibverbs_note_new(uint64_t wr_id, enum ibv_wc_status status,
                                      const char *reason);
/* Frees the note and returns false if it cannot be filed. */
bool ibverbs_note_file(struct ibverbs_context *context, struct ibverbs_notebook *notebook,
                       struct ibverbs_note *note);
void ibverbs_note_failure(struct ibverbs_context *context, struct ibverbs_notebook *notebook,
                          uint64_t wr_id, enum ibv_wc_status status, const char *reason);
/* Unfiles the note about a request, for the caller to free. NULL if there is none. */
struct ibverbs_note *ibverbs_note_take(struct ibverbs_context *context, uint64_t wr_id);
void ibverbs_notebook_clear(struct ibverbs_context *context, struct ibverbs_notebook *notebook);
void ibverbs_notes_free(struct list *notes);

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
void ibverbs_window_work_completed(struct ibverbs_note *note, bool succeeded);
void ibverbs_window_invalidated(struct ibverbs_context *context, uint32_t rkey);
/* Before the QP's notes are dropped: takes each bind whose fate is unknown as done. */
void ibverbs_windows_settle(struct ibverbs_qp *qp);
/* Before the QP is destroyed. */
int ibverbs_windows_let_go(struct ibverbs_qp *qp, struct error *error);

/* completion.c. Completes a request that never reached the device, after what the CQ holds. */
void ibverbs_complete_refused(struct ibverbs_qp *qp, uint64_t wr_id, enum ibv_wc_status status,
                              const char *reason);
void ibverbs_cq_notified(struct ibverbs_cq *cq);

/* qp.c */
struct ibverbs_qp *ibverbs_find_qp(struct ibverbs_context *context, uint32_t qp_num);
/* Has the device asked whether it has stopped the QP, and if so the daemon told. */
void ibverbs_qp_ask_state(struct ibverbs_qp *qp, const char *reason);
/* The same after a failed completion, unless the QP's known state accounts for that. */
void ibverbs_qp_check_state(struct ibverbs_qp *qp, const char *reason);
/* Moves the QP to ERR. */
void ibverbs_qp_fail(struct ibverbs_qp *qp, const char *reason);
/* After posting: sees to it that work on a QP in ERR is flushed. */
void ibverbs_qp_posted(struct ibverbs_qp *qp);

/* context.c */
int ibverbs_check_port(const struct ibverbs_context *context, uint8_t port, struct error *error);

/* datagram.c */
int ibverbs_check_address(const struct ibverbs_context *context, const struct ibv_ah_attr *attr,
                          struct error *error);
/* For an address that the device refused: fails if it can tell why. */
int ibverbs_explain_address(const struct ibverbs_context *context, const struct ibv_ah_attr *attr,
                            struct error *error);

/* send.c */
void ibverbs_submit_batch(struct ibverbs_context *context);

/* The slots of struct device_ops, which documents them. */
#define DECLARE_OPERATION(name) __typeof__(*((struct device_ops *)0)->name) ibverbs_##name
DECLARE_OPERATION(open_context);
DECLARE_OPERATION(close_context);
DECLARE_OPERATION(read_events);
DECLARE_OPERATION(query_device);
DECLARE_OPERATION(query_port);
DECLARE_OPERATION(query_gid);
DECLARE_OPERATION(query_pkey);
DECLARE_OPERATION(alloc_pd);
DECLARE_OPERATION(dealloc_pd);
DECLARE_OPERATION(reg_mr);
DECLARE_OPERATION(dereg_mr);
DECLARE_OPERATION(alloc_mw);
DECLARE_OPERATION(dealloc_mw);
DECLARE_OPERATION(create_cq);
DECLARE_OPERATION(resize_cq);
DECLARE_OPERATION(destroy_cq);
DECLARE_OPERATION(poll_cq);
DECLARE_OPERATION(req_notify_cq);
DECLARE_OPERATION(open_xrcd);
DECLARE_OPERATION(close_xrcd);
DECLARE_OPERATION(create_ah);
DECLARE_OPERATION(destroy_ah);
DECLARE_OPERATION(create_srq);
DECLARE_OPERATION(set_srq_limit);
DECLARE_OPERATION(query_srq);
DECLARE_OPERATION(destroy_srq);
DECLARE_OPERATION(create_qp);
DECLARE_OPERATION(open_qp);
DECLARE_OPERATION(modify_qp);
DECLARE_OPERATION(query_qp);
DECLARE_OPERATION(destroy_qp);
DECLARE_OPERATION(attach_mcast);
DECLARE_OPERATION(detach_mcast);
DECLARE_OPERATION(post_send);
DECLARE_OPERATION(post_failure);
DECLARE_OPERATION(ring_send);
DECLARE_OPERATION(post_recv);
DECLARE_OPERATION(post_srq_recv);
