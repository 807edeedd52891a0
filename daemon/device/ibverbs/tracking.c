/* Work requests whose completions need more than passing on, and the substitutes for bad ones. */
#include "daemon/device/ibverbs/backend.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

/* For one queue. The first failure stops it, so later reasons are seldom read. */
#define MAX_REASONS 64

#define FIRST_MULTICAST_LID 0xc000

static int compare_ids(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;

    return (a > b) - (a < b);
}

struct ibverbs_tracked *ibverbs_tracked_new(uint64_t wr_id, enum ibv_wc_status status,
                                            const char *reason)
{
    size_t length = reason ? strnlen(reason, ERROR_TEXT_SIZE - 1) : 0;
    struct ibverbs_tracked *tracked = calloc(1, sizeof(*tracked) + length + 1);

    if (!tracked)
        return NULL;
    tracked->wr_id = wr_id;
    tracked->status = status;
    if (reason)
        memcpy(tracked->reason, reason, length);
    return tracked;
}

struct ibverbs_tracked *ibverbs_track(struct ibverbs_context *context,
                                      struct ibverbs_tracker *tracker, uint64_t wr_id,
                                      enum ibv_wc_status status, const char *reason)
{
    struct ibverbs_tracked *tracked =
        ibverbs_tracked_new(wr_id, status, tracker->reasons < MAX_REASONS ? reason : NULL);
    struct ibverbs_tracked **found =
        tracked ? tsearch(tracked, &context->tracked, compare_ids) : NULL;

    if (!found || *found != tracked) {
        free(tracked);
        return NULL;
    }
    tracked->tracker = tracker;
    tracker->reasons += tracked->reason[0] != '\0';
    list_append(&tracker->requests, &tracked->link);
    return tracked;
}

static void untrack(struct ibverbs_context *context, struct ibverbs_tracked *tracked)
{
    tdelete(tracked, &context->tracked, compare_ids);
    list_remove(&tracked->link);
    tracked->tracker->reasons -= tracked->reason[0] != '\0';
    if (tracked->hidden_in)
        tracked->hidden_in->hidden--;
}

struct ibverbs_tracked *ibverbs_untrack(struct ibverbs_context *context, uint64_t wr_id)
{
    struct ibverbs_tracked **found = tfind(&wr_id, &context->tracked, compare_ids);
    struct ibverbs_tracked *tracked = found ? *found : NULL;

    if (tracked)
        untrack(context, tracked);
    return tracked;
}

void ibverbs_tracker_clear(struct ibverbs_context *context, struct ibverbs_tracker *tracker)
{
    list_for_each_safe (tracked, &tracker->requests, struct ibverbs_tracked, link) {
        untrack(context, tracked);
        list_remove(&tracked->window_link);
        free(tracked);
    }
}

void ibverbs_tracked_free_all(struct list *list)
{
    while (!list_is_empty(list))
        free(container_of(list_shift(list), struct ibverbs_tracked, link));
}

/*
 * What a substitute reads or writes. No number is an invalid key on every device, but every device
 * must refuse a key from another PD; and if one did not, this byte means nothing and is read-only.
 */
static unsigned char unused_byte;

int ibverbs_substitute_init(struct ibverbs_context *context, struct error *error)
{
    struct ibverbs_substitute *substitute = &context->substitute;
    int result = verbs_create(substitute->pd, ibv_alloc_pd(context->verbs));

    if (result < 0)
        return ibverbs_explain(context->base.device, result, error, "allocate a PD");
    result = verbs_create(substitute->mr, ibv_reg_mr_iova2(substitute->pd, &unused_byte, 1,
                                                           (uintptr_t)&unused_byte, 0));
    return ibverbs_explain_registration(context->base.device, result, 1, error);
}

void ibverbs_substitute_deinit(struct ibverbs_substitute *substitute)
{
    if (substitute->mw)
        ibv_dealloc_mw(substitute->mw);
    if (substitute->ah)
        ibv_destroy_ah(substitute->ah);
    if (substitute->mr)
        ibv_dereg_mr(substitute->mr);
    if (substitute->pd)
        ibv_dealloc_pd(substitute->pd);
}

struct ibv_sge ibverbs_substitute_sge(const struct ibverbs_context *context, uint32_t length)
{
    return (struct ibv_sge){
        .addr = (uintptr_t)&unused_byte,
        .length = length,
        .lkey = context->substitute.mr->lkey,
    };
}

/*
 * Providers follow the AH of every request on a UD QP. Nothing is ever sent to this one; it is a
 * multicast address because those need no neighbour lookup, so the loop can make it.
 */
static struct ibv_ah *get_ah(struct ibverbs_context *context)
{
    struct ibverbs_substitute *substitute = &context->substitute;
    struct ibv_ah_attr attr = {
        .grh.dgid.raw = {0xff, 0x02, [15] = 1},
        .dlid = FIRST_MULTICAST_LID,
        .is_global = 1,
    };

    while (!substitute->ah && attr.port_num < context->attributes.orig_attr.phys_port_cnt) {
        attr.port_num++;
        substitute->ah = ibv_create_ah(substitute->pd, &attr);
    }
    return substitute->ah;
}

/* An invalidation waits for all earlier work, and then fails, as its window is of type 1. */
static bool make_invalidation(struct ibverbs_substitute *substitute, struct ibv_send_wr *request)
{
    if (!substitute->mw)
        substitute->mw = ibv_alloc_mw(substitute->pd, IBV_MW_TYPE_1);
    if (!substitute->mw)
        return false;
    request->opcode = IBV_WR_LOCAL_INV;
    request->invalidate_rkey = substitute->mw->rkey;
    return true;
}

bool ibverbs_substitute_send(struct ibverbs_qp *qp, struct ibv_send_wr *request,
                             struct ibv_sge *sge)
{
    struct ibverbs_context *context = context_of(qp->base.context);
    enum ibv_qp_type type = qp->object.qp->qp_type;

    *request = (struct ibv_send_wr){
        .wr_id = request->wr_id,
        .opcode = IBV_WR_SEND,
        .send_flags = IBV_SEND_SIGNALED,
        .sg_list = sge,
    };
    if (type == IBV_QPT_RC && context->driver->errors_end_retries &&
        make_invalidation(&context->substitute, request))
        return true;
    *sge = ibverbs_substitute_sge(context, 1);
    request->num_sge = 1;
    if (type != IBV_QPT_UD)
        return true;
    request->wr.ud.ah = get_ah(context);
    return request->wr.ud.ah != NULL;
}
