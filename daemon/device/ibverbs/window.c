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
    struct ibverbs_mw *window;
    int result;

    if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2)
        return refuse(error, EINVAL, "a window is of type 1 or 2, not %d", (int)type);
    window = calloc(1, sizeof(*window));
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
    list_init(&window->notes);
    if (keymap_insert(&context->windows, &window->index) < 0) {
        ibv_dealloc_mw(window->object.mw);
        free(window);
        return refuse_no_memory(error);
    }
    ibverbs_object_add(context, &window->object, IBVERBS_MW);
    *made = &window->base;
    return 0;
}

static void detach_note(struct ibverbs_note *note)
{
    list_remove(&note->window_link);
    note->window = NULL;
}

/* Destroys the device's window. The backend's stays, and can only be deallocated. */
static int retire(struct ibverbs_mw *window, struct error *error)
{
    struct ibverbs_context *context = context_of(window->base.context);
    int result = ibverbs_object_release(context, &window->object, error);

    if (result < 0)
        return result;
    keymap_remove(&context->windows, &window->index);
    list_remove(&window->holder_link);
    list_for_each_safe (note, &window->notes, struct ibverbs_note, window_link)
        detach_note(note);
    return 0;
}

int ibverbs_dealloc_mw(struct device_mw *mw, struct error *error)
{
    int result = retire(mw_of(mw), error);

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

static void set_holder(struct ibverbs_mw *window, struct ibverbs_qp *qp)
{
    if (window->object.mw->type != IBV_MW_TYPE_2)
        return;
    list_remove(&window->holder_link);
    list_append(&qp->windows, &window->holder_link);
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
    else if (!window->bound && context->driver->fragile_windows)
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
 * in the CQ there is no note, and the request is taken to succeed.
 */
static struct ibverbs_note *watch(struct ibverbs_qp *qp, struct ibverbs_mw *window,
                                  struct ibv_send_wr *request)
{
    bool hidden = !(request->send_flags & IBV_SEND_SIGNALED);
    struct ibverbs_note *note;

    if (hidden && qp->send_cq->hidden >= qp->send_cq->spare)
        return NULL;
    note = ibverbs_note_new(request->wr_id, IBV_WC_SUCCESS, NULL);
    if (!note || !ibverbs_note_file(context_of(qp->base.context), &qp->notebook, note))
        return NULL;
    note->window = window;
    note->qp = qp;
    note->binds = request->opcode == IBV_WR_BIND_MW;
    note->was_bound = window->bound;
    note->previous_rkey = window->object.mw->rkey;
    list_append(&window->notes, &note->window_link);
    if (hidden) {
        note->hidden_in = qp->send_cq;
        qp->send_cq->hidden++;
        request->send_flags |= IBV_SEND_SIGNALED;
    }
    return note;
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
    struct ibverbs_note *note;
    int result;

    if (!window || (binds && check_bind(qp->object.qp->pd, wr, why) < 0))
        return IBV_WC_MW_BIND_ERR;
    note = watch(qp, window, &request);
    result = binds ? post_bind(qp, wr, &request) : post_alone(qp->object.qp, &request);
    if (result < 0) {
        if (note) {
            detach_note(note);
            free(ibverbs_note_take(context_of(qp->base.context), wr->wr_id));
        }
        ibverbs_explain(qp->base.context->device, result, why, "%s the window",
                        binds ? "bind" : "invalidate");
        return IBV_WC_MW_BIND_ERR;
    }
    window->bound = binds;
    if (binds && !note)
        set_holder(window, qp);
    return IBV_WC_SUCCESS;
}

/* Later work on the window counted on this request, so it fails too and has nothing to undo. */
static void undo(struct ibverbs_mw *window, struct ibverbs_note *note)
{
    window->object.mw->rkey = note->previous_rkey;
    window->bound = note->was_bound;
    while (note->window_link.next != &window->notes)
        detach_note(list_first(&note->window_link, struct ibverbs_note, window_link));
}

void ibverbs_window_work_completed(struct ibverbs_note *note, bool succeeded)
{
    struct ibverbs_mw *window = note->window;

    if (!window)
        return;
    if (!succeeded)
        undo(window, note);
    else if (!note->binds)
        list_remove(&window->holder_link);
    else if (window->bound || note->window_link.next != &window->notes)
        set_holder(window, note->qp); /* else the peer's invalidation was polled first */
    detach_note(note);
}

void ibverbs_window_invalidated(struct ibverbs_context *context, uint32_t rkey)
{
    struct ibverbs_mw *window = find_window(context, rkey);

    if (!window)
        return;
    window->bound = false;
    list_remove(&window->holder_link);
}

void ibverbs_windows_settle(struct ibverbs_qp *qp)
{
    list_for_each (note, &qp->notebook.notes, struct ibverbs_note, link)
        if (note->window && note->binds)
            set_holder(note->window, qp);
}

/*
 * rxe refuses to destroy a QP that has a window bound, and in older kernels waits 50 seconds
 * instead. Invalidating the window is no way out, as the peer may have done so unseen.
 */
int ibverbs_windows_let_go(struct ibverbs_qp *qp, struct error *error)
{
    bool fragile = context_of(qp->base.context)->driver->fragile_windows;

    ibverbs_windows_settle(qp);
    list_for_each_safe (window, &qp->windows, struct ibverbs_mw, holder_link) {
        int result = fragile ? retire(window, error) : 0;

        if (result < 0)
            return result;
        list_remove(&window->holder_link);
    }
    return 0;
}
