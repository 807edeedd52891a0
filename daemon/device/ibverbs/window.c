/*
 * Memory windows. Providers name a window by its current key, which each bind changes and which
 * libibverbs leaves to its caller to track. So the key moves on when a bind is posted, and back if
 * that bind fails or is flushed.
 */
#include "daemon/device/ibverbs/backend.h"

#include <stdlib.h>

#define KEY_BITS 8
#define KEY_MASK 0xffU

int ibverbs_alloc_mw(struct device_pd *pd, enum ibv_mw_type type, struct device_mw **made,
                     struct error *error)
{
    struct ibverbs_context *context = context_of(pd->context);
    struct ibverbs_mw *window = calloc(1, sizeof(*window));
    int result;

    if (!window)
        return refuse_no_memory(error);
    result = verbs_create(window->object.mw, ibv_alloc_mw(pd_of(pd)->object.pd, type));
    if (result < 0) {
        free(window);
        return ibverbs_explain(pd->context->device, result, error, "allocate a type %d window",
                               (int)type);
    }
    window->base = (struct device_mw){pd->context, window->object.mw->rkey};
    window->index = window->base.rkey >> KEY_BITS;
    list_init(&window->pending);
    if (keymap_insert(&context->windows, &window->index) < 0) {
        ibv_dealloc_mw(window->object.mw);
        free(window);
        return refuse_no_memory(error);
    }
    ibverbs_object_add(context, &window->object, KIND_MW);
    *made = &window->base;
    return 0;
}

static void detach_tracked(struct ibverbs_tracked *tracked)
{
    list_remove(&tracked->window_link);
    tracked->window = NULL;
}

/* Destroys the device's window. The backend's stays, and can only be deallocated. */
static int release_window(struct ibverbs_mw *window, struct error *error)
{
    struct ibverbs_context *context = context_of(window->base.context);
    int result = ibverbs_object_release(context, &window->object, error);

    if (result < 0)
        return result;
    keymap_remove(&context->windows, &window->index);
    list_remove(&window->qp_link);
    list_for_each_safe (tracked, &window->pending, struct ibverbs_tracked, window_link)
        detach_tracked(tracked);
    return 0;
}

int ibverbs_dealloc_mw(struct device_mw *mw, struct error *error)
{
    int result = release_window(mw_of(mw), error);

    if (result == 0)
        ibverbs_object_free(&mw_of(mw)->object);
    return result;
}

static struct ibverbs_mw *find_window(const struct ibverbs_context *context, uint32_t rkey)
{
    uint32_t *index = keymap_find(&context->windows, rkey >> KEY_BITS);
    struct ibverbs_mw *window = index ? container_of(index, struct ibverbs_mw, index) : NULL;

    return window && window->object.mw->rkey == rkey ? window : NULL;
}

static void attach_to_qp(struct ibverbs_mw *window, struct ibverbs_qp *qp)
{
    if (window->object.mw->type != IBV_MW_TYPE_2)
        return;
    list_remove(&window->qp_link);
    list_append(&qp->windows, &window->qp_link);
}

static int check_bound_range(const struct ibv_pd *pd, const struct device_send_wr *wr,
                             struct error *why)
{
    const struct ibverbs_mr *mr = mr_of(wr->bind.mr);

    if (mr->pd != pd)
        return refuse(why, EINVAL, "the region is not in the QP's PD");
    if (!(mr->access & IBV_ACCESS_MW_BIND))
        return refuse(why, EACCES, "the region of lkey %#x lacks IBV_ACCESS_MW_BIND",
                      mr->base.lkey);
    if ((wr->bind.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) &&
        !(mr->access & IBV_ACCESS_LOCAL_WRITE))
        return refuse(why, EACCES, "a writable window needs a region with IBV_ACCESS_LOCAL_WRITE");
    return ibverbs_check_range(mr, wr->bind.addr, wr->bind.length, why);
}

static int check_bind(const struct ibv_pd *pd, const struct device_send_wr *wr, struct error *why)
{
    const struct ibv_mw *mw = mw_of(wr->bind.mw)->object.mw;

    if (!mw)
        return refuse(why, EINVAL,
                      "the window was still bound to a QP when that was destroyed, after which "
                      "this device cannot use it; allocate another");
    if (mw->pd != pd)
        return refuse(why, EINVAL, "the window is not in the QP's PD");
    if (mw->type == IBV_MW_TYPE_1 && (wr->bind.access & IBV_ACCESS_ZERO_BASED))
        return refuse(why, EINVAL, "a type 1 window cannot be zero-based");
    if (wr->bind.mr && wr->bind.length > 0)
        return check_bound_range(pd, wr, why);
    if (mw->type == IBV_MW_TYPE_2)
        return refuse(why, EINVAL, "a type 2 window is unbound by invalidation, not by length 0");
    return 0;
}

/* The key must be checked here: rxe would invalidate any process's window. */
static struct ibverbs_mw *check_invalidation(const struct ibverbs_qp *qp, uint32_t rkey,
                                             struct error *why)
{
    const struct ibverbs_context *context = context_of(qp->base.context);
    struct ibverbs_mw *window = find_window(context, rkey);

    if (!window || window->object.mw->pd != qp->object.qp->pd)
        error_format(why, "rkey %#x names no window of the QP's PD", rkey);
    else if (window->object.mw->type != IBV_MW_TYPE_2)
        error_format(why, "rkey %#x names a type 1 window, which cannot be invalidated", rkey);
    else if (!window->bound && context->driver->mishandles_windows)
        error_format(why, "the window of rkey %#x is not bound", rkey);
    else
        return window;
    return NULL;
}

static int post_alone(struct ibv_qp *qp, struct ibv_send_wr *request)
{
    struct ibv_send_wr *refused;

    return verbs_status(ibv_post_send(qp, request, &refused));
}

static int post_bind(struct ibverbs_qp *qp, const struct device_send_wr *wr,
                     struct ibv_send_wr *request)
{
    struct ibv_mw *mw = mw_of(wr->bind.mw)->object.mw;
    /* irdma reads fields of its own that follow; zeroes mean an ordinary region. */
    struct {
        struct ibv_mr mr;
        char provider_fields[64];
    } no_region = {.mr = {.context = mw->context, .pd = mw->pd}};
    struct ibv_mw_bind bind = {.wr_id = request->wr_id, .send_flags = request->send_flags};
    uint32_t rkey = (mw->rkey & ~KEY_MASK) | (wr->bind.rkey & KEY_MASK);
    int result;

    if (wr->bind.mr && wr->bind.length > 0)
        bind.bind_info = (struct ibv_mw_bind_info){
            .mr = mr_of(wr->bind.mr)->object.mr,
            .addr = wr->bind.addr,
            .length = wr->bind.length,
            .mw_access_flags = wr->bind.access & (REMOTE_ACCESS | IBV_ACCESS_ZERO_BASED),
        };
    else if (context_of(qp->base.context)->driver->unbind_needs_mr)
        bind.bind_info.mr = &no_region.mr;

    /*
     * ibv_bind_mw() can only give the next key. After a failed bind a client may ask for another,
     * and gets it by the request that the supported providers turn that call into.
     */
    if (mw->type == IBV_MW_TYPE_1 && rkey == ibv_inc_rkey(mw->rkey))
        return verbs_status(ibv_bind_mw(qp->object.qp, mw, &bind));
    request->bind_mw.mw = mw;
    request->bind_mw.rkey = rkey;
    request->bind_mw.bind_info = bind.bind_info;
    result = post_alone(qp->object.qp, request);
    if (result == 0)
        mw->rkey = rkey;
    return result;
}

/*
 * Arranges to hear how the request ends, signaling it if the client did not. With no room for that
 * in the CQ the request is not tracked, and is taken to succeed.
 */
static struct ibverbs_tracked *track(struct ibverbs_qp *qp, struct ibverbs_mw *window,
                                     struct ibv_send_wr *request)
{
    bool hidden = !(request->send_flags & IBV_SEND_SIGNALED);
    struct ibverbs_tracked *tracked;

    if (hidden && qp->send_cq->hidden >= qp->send_cq->spare)
        return NULL;
    tracked = ibverbs_track(context_of(qp->base.context), &qp->tracker, request->wr_id,
                            IBV_WC_SUCCESS, NULL);
    if (!tracked)
        return NULL;
    tracked->window = window;
    tracked->qp = qp;
    tracked->binds = request->opcode == IBV_WR_BIND_MW;
    tracked->was_bound = window->bound;
    tracked->previous_rkey = window->object.mw->rkey;
    list_append(&window->pending, &tracked->window_link);
    if (hidden) {
        tracked->hidden_in = qp->send_cq;
        qp->send_cq->hidden++;
        request->send_flags |= IBV_SEND_SIGNALED;
    }
    return tracked;
}

enum ibv_wc_status ibverbs_post_window_work(struct ibverbs_qp *qp, const struct device_send_wr *wr,
                                            struct error *why)
{
    bool binds = wr->opcode == IBV_WR_BIND_MW;
    struct ibv_send_wr request = {
        .wr_id = wr->wr_id,
        .opcode = binds ? IBV_WR_BIND_MW : IBV_WR_LOCAL_INV,
        .send_flags = wr->flags & (IBV_SEND_SIGNALED | IBV_SEND_FENCE),
        .invalidate_rkey = binds ? 0 : wr->immediate,
    };
    struct ibverbs_mw *window =
        binds ? mw_of(wr->bind.mw) : check_invalidation(qp, wr->immediate, why);
    struct ibverbs_tracked *tracked;
    int result;

    if (!window || (binds && check_bind(qp->object.qp->pd, wr, why) < 0))
        return IBV_WC_MW_BIND_ERR;
    tracked = track(qp, window, &request);
    result = binds ? post_bind(qp, wr, &request) : post_alone(qp->object.qp, &request);
    if (result < 0) {
        if (tracked) {
            detach_tracked(tracked);
            free(ibverbs_untrack(context_of(qp->base.context), wr->wr_id));
        }
        ibverbs_explain(qp->base.context->device, result, why, "%s the window",
                        binds ? "bind" : "invalidate");
        return IBV_WC_MW_BIND_ERR;
    }
    window->bound = binds;
    if (binds && !tracked)
        attach_to_qp(window, qp);
    return IBV_WC_SUCCESS;
}

/* Later work on the window counted on this request, so it fails too and has nothing to undo. */
static void undo(struct ibverbs_mw *window, struct ibverbs_tracked *tracked)
{
    window->object.mw->rkey = tracked->previous_rkey;
    window->bound = tracked->was_bound;
    while (tracked->window_link.next != &window->pending)
        detach_tracked(list_first(&tracked->window_link, struct ibverbs_tracked, window_link));
}

void ibverbs_window_work_completed(struct ibverbs_tracked *tracked, bool succeeded)
{
    struct ibverbs_mw *window = tracked->window;

    if (!window)
        return;
    if (!succeeded)
        undo(window, tracked);
    else if (!tracked->binds)
        list_remove(&window->qp_link);
    else if (window->bound || tracked->window_link.next != &window->pending)
        attach_to_qp(window, tracked->qp); /* else the peer's invalidation was polled first */
    detach_tracked(tracked);
}

void ibverbs_window_invalidated(struct ibverbs_context *context, uint32_t rkey)
{
    struct ibverbs_mw *window = find_window(context, rkey);

    if (!window)
        return;
    window->bound = false;
    list_remove(&window->qp_link);
}

void ibverbs_windows_assume_bound(struct ibverbs_qp *qp)
{
    list_for_each (tracked, &qp->tracker.requests, struct ibverbs_tracked, link)
        if (tracked->window && tracked->binds)
            attach_to_qp(tracked->window, qp);
}

/*
 * rxe refuses to destroy a QP that has a window bound, and in older kernels waits 50 seconds
 * instead. Invalidating the window is no way out, as the peer may have done so unseen.
 */
int ibverbs_windows_detach(struct ibverbs_qp *qp, struct error *error)
{
    bool mishandled = context_of(qp->base.context)->driver->mishandles_windows;

    ibverbs_windows_assume_bound(qp);
    list_for_each_safe (window, &qp->windows, struct ibverbs_mw, qp_link) {
        int result = mishandled ? release_window(window, error) : 0;

        if (result < 0)
            return result;
        list_remove(&window->qp_link);
    }
    return 0;
}
