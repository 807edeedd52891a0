/* What all objects have in common: a place in their context, and how they end. */
#include "daemon/device/ibverbs/backend.h"

#include <stdlib.h>

static const char *const kind_names[IBVERBS_KIND_COUNT] = {
    [IBVERBS_MW] = "window",       [IBVERBS_QP] = "QP", [IBVERBS_AH] = "address handle",
    [IBVERBS_SRQ] = "SRQ",         [IBVERBS_CQ] = "CQ", [IBVERBS_MR] = "region",
    [IBVERBS_XRCD] = "XRC domain", [IBVERBS_PD] = "PD",
};

void ibverbs_object_add(struct ibverbs_context *context, struct ibverbs_object *object,
                        enum ibverbs_kind kind)
{
    object->kind = kind;
    list_append(&context->objects[kind], &object->link);
}

static int destroy_verbs_object(const struct ibverbs_object *object)
{
    switch (object->kind) {
    case IBVERBS_MW:
        return ibv_dealloc_mw(object->mw);
    case IBVERBS_QP:
        return ibv_destroy_qp(object->qp);
    case IBVERBS_AH:
        return ibv_destroy_ah(object->ah);
    case IBVERBS_SRQ:
        return ibv_destroy_srq(object->srq);
    case IBVERBS_CQ:
        return ibv_destroy_cq(object->cq);
    case IBVERBS_MR:
        return ibv_dereg_mr(object->mr);
    case IBVERBS_XRCD:
        return ibv_close_xrcd(object->xrcd);
    default:
        return ibv_dealloc_pd(object->pd);
    }
}

int ibverbs_object_release(struct ibverbs_context *context, struct ibverbs_object *object,
                           struct error *error)
{
    int result = object->any ? verbs_status(destroy_verbs_object(object)) : 0;

    /* The kernel has destroyed it along with the device. Unread events may still name it. */
    if (result == -EIO)
        context->gone = true;
    else if (result < 0)
        return ibverbs_explain(context->base.device, result, error, "destroy the %s",
                               kind_names[object->kind]);
    object->any = NULL;
    return 0;
}

void ibverbs_object_free(struct ibverbs_object *object)
{
    list_remove(&object->link);
    free(object);
}

int ibverbs_object_destroy(struct device_context *context, struct ibverbs_object *object,
                           struct error *error)
{
    int result = ibverbs_object_release(context_of(context), object, error);

    if (result == 0)
        ibverbs_object_free(object);
    return result;
}
