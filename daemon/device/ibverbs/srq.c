/* Shared receive queues, and the XRC domains that some of them belong to. */
#include "daemon/device/ibverbs/backend.h"

#include <fcntl.h>
#include <stdlib.h>

static int explain_xrcd(const struct device *device, const struct device_xrcd_attr *attr, int code,
                        struct error *error)
{
    if (code == -EAGAIN && !(attr->oflags & O_CREAT))
        return refuse(error, EAGAIN, "the file has no XRC domain on %s, and O_CREAT was not given",
                      device->name);
    if (code == -EINVAL && attr->fd >= 0 && (attr->oflags & O_EXCL))
        return refuse(error, EINVAL, "the file has an XRC domain on %s, and O_EXCL was given",
                      device->name);
    return ibverbs_explain(device, code, error, "open an XRC domain");
}

int ibverbs_open_xrcd(struct device_context *base, const struct device_xrcd_attr *attr,
                      struct device_xrcd **made, struct error *error)
{
    struct ibverbs_context *context = context_of(base);
    struct ibv_xrcd_init_attr init = {
        .comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
        .fd = attr->fd,
        .oflags = attr->oflags & (O_CREAT | O_EXCL),
    };
    struct ibverbs_xrcd *xrcd = calloc(1, sizeof(*xrcd));
    int result;

    if (!xrcd)
        return refuse_no_memory(error);
    result = verbs_create(xrcd->object.xrcd, ibv_open_xrcd(context->verbs, &init));
    if (result < 0) {
        free(xrcd);
        return explain_xrcd(base->device, attr, result, error);
    }
    ibverbs_object_add(context, &xrcd->object, IBVERBS_XRCD);
    xrcd->base.context = base;
    *made = &xrcd->base;
    return 0;
}

int ibverbs_close_xrcd(struct device_xrcd *xrcd, struct error *error)
{
    return ibverbs_object_destroy(xrcd->context, &xrcd_of(xrcd)->object, error);
}

static int create_verbs_srq(struct ibverbs_srq *srq, const struct device_srq_attr *attr)
{
    struct ibv_pd *pd = pd_of(attr->pd)->object.pd;
    struct ibv_srq_init_attr plain = {.srq_context = srq, .attr = attr->limits};
    struct ibv_srq_init_attr_ex xrc;
    int result;

    plain.attr.max_sge = MAX(plain.attr.max_sge, 1); /* a decoy has one */
    if (!attr->xrcd)
        return verbs_create(srq->object.srq, ibv_create_srq(pd, &plain));

    xrc = (struct ibv_srq_init_attr_ex){
        .srq_context = srq,
        .attr = plain.attr,
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |
                     IBV_SRQ_INIT_ATTR_CQ,
        .srq_type = IBV_SRQT_XRC,
        .pd = pd,
        .xrcd = xrcd_of(attr->xrcd)->object.xrcd,
        .cq = cq_of(attr->cq)->object.cq,
    };
    result = verbs_create(srq->object.srq, ibv_create_srq_ex(pd->context, &xrc));
    if (result < 0)
        return result;
    result = verbs_status(ibv_get_srq_num(srq->object.srq, &srq->base.srq_num));
    if (result < 0)
        ibv_destroy_srq(srq->object.srq);
    return result;
}

int ibverbs_create_srq(const struct device_srq_attr *attr, void *user, struct device_srq **made,
                       struct error *error)
{
    struct device_context *base = attr->pd->context;
    const struct ibv_device_attr *most = &context_of(base)->attributes.orig_attr;
    struct ibverbs_srq *srq;
    int result;

    if (attr->limits.max_wr < 1 || attr->limits.max_wr > (uint32_t)most->max_srq_wr ||
        attr->limits.max_sge > (uint32_t)most->max_srq_sge)
        return refuse(error, EINVAL,
                      "an SRQ on %s has 1 to %d requests of up to %d SGEs, not %u of %u",
                      base->device->name, most->max_srq_wr, most->max_srq_sge, attr->limits.max_wr,
                      attr->limits.max_sge);
    srq = calloc(1, sizeof(*srq));
    if (!srq)
        return refuse_no_memory(error);
    srq->base = (struct device_srq){.context = base, .user = user};
    result = create_verbs_srq(srq, attr);
    if (result < 0) {
        free(srq);
        return ibverbs_explain(base->device, result, error, "create an SRQ of %u requests",
                               attr->limits.max_wr);
    }
    list_init(&srq->notebook.notes);
    ibverbs_object_add(context_of(base), &srq->object, IBVERBS_SRQ);
    *made = &srq->base;
    return 0;
}

int ibverbs_set_srq_limit(struct device_srq *srq, uint32_t limit, struct error *error)
{
    struct ibv_srq_attr attr = {.srq_limit = limit};
    int result = verbs_status(ibv_modify_srq(srq_of(srq)->object.srq, &attr, IBV_SRQ_LIMIT));

    return ibverbs_explain(srq->context->device, result, error, "set the SRQ's limit to %u", limit);
}

int ibverbs_query_srq(struct device_srq *srq, struct ibv_srq_attr *attr, struct error *error)
{
    int result = verbs_status(ibv_query_srq(srq_of(srq)->object.srq, attr));

    return ibverbs_explain(srq->context->device, result, error, "query the SRQ");
}

int ibverbs_destroy_srq(struct device_srq *base, struct error *error)
{
    struct ibverbs_context *context = context_of(base->context);
    struct ibverbs_srq *srq = srq_of(base);
    int result = ibverbs_object_release(context, &srq->object, error);

    if (result < 0)
        return result;
    ibverbs_notebook_clear(context, &srq->notebook);
    ibverbs_object_free(&srq->object);
    return 0;
}
