/* Creating and destroying QPs. */
#include "daemon/verbs/qp.h"

#include "daemon/core/description.h"
#include "daemon/datapath/completion.h"
#include "daemon/datapath/cq_ring.h"
#include "daemon/datapath/failure.h"
#include "daemon/datapath/retire.h"
#include "daemon/datapath/work_queue.h"
#include "daemon/verbs/verbs.h"
#include "proto/convert.h"
#include "proto/names.h"

#include <arpa/inet.h>
#include <stdlib.h>

void qp_purge_completions(struct qp *qp)
{
    struct cq *cqs[] = {qp->send.cq, qp->recv_cq};

    retire_all(&qp->send);
    retire_all(&qp->recv);
    for (size_t i = 0; i < ARRAY_SIZE(cqs); i++) {
        if (!cqs[i])
            continue;
        cq_catch_up(cqs[i]);
        cq_ring_purge(cqs[i], qp->number);
    }
}

static int destroy_qp(struct object *object, struct error *error)
{
    struct qp *qp = (struct qp *)object;
    int result = multicast_detach_all(qp, error);

    /* Some providers drop a QP's completions with it, and the SRQ's credit would go with them. */
    if (qp->srq)
        cq_catch_up(qp->recv_cq);
    if (result < 0 || (result = object->context->ops->destroy_qp(qp->hw, error)) < 0)
        return result;
    qp->hw = NULL;
    qp_purge_completions(qp);
    return 0;
}

static void close_queues(struct object *object)
{
    list_remove(&((struct qp *)object)->held.link);
    work_queue_close(&((struct qp *)object)->send);
    work_queue_close(&((struct qp *)object)->recv);
}

static void release_qp(struct object *object)
{
    struct qp *qp = (struct qp *)object;

    close_queues(object);
    multicast_forget_all(qp);
    keymap_remove(&object->context->qps, &qp->number);
    free(qp->error_cause);
}

static void describe_qp(const struct object *object, struct description *description)
{
    const struct qp *qp = (const struct qp *)object;
    char gid[INET6_ADDRSTRLEN];

    detail_text(description, "type", qp_type_name(qp->type));
    detail_number(description, "qp_num", qp->number);
    detail_text(description, "state", qp_state_name(qp->state));
    if (!qp->path.address.port_num)
        return;
    detail_number(description, "peer_qp_num", qp->path.qp_num);
    if (qp->path.address.is_global)
        detail_text(description, "peer_gid",
                    inet_ntop(AF_INET6, qp->path.address.grh.dgid.raw, gid, sizeof(gid)));
    else
        detail_number(description, "peer_lid", qp->path.address.dlid);
}

static const struct object_class qp_class = {
    .kind = KIND_QP,
    .resource = RESOURCE_QPS,
    .size = sizeof(struct qp),
    .order = DESTROY_EARLY,
    .destroy = destroy_qp,
    .abandon = close_queues,
    .release = release_qp,
    .describe = describe_qp,
};

static int qp_new(struct call *call, uint64_t owner_handle, enum ibv_qp_type type,
                  struct qp **result)
{
    struct object *owner;
    struct qp *qp;
    int status =
        call_find(call, owner_handle, type == IBV_QPT_XRC_RECV ? KIND_XRCD : KIND_PD, &owner);

    if (status < 0 || (status = object_new(&qp_class, owner, &qp, &call->error)) < 0)
        return status;
    qp->type = type;
    qp->object.uses = qp->uses;
    qp->object.use_count = ARRAY_SIZE(qp->uses);
    list_init(&qp->groups);
    *result = qp;
    return 0;
}

/* Finds an object of the QP's context, and makes the QP its dependant. */
static int use(struct qp *qp, uint32_t index, uint64_t handle, enum kind kind, void *result,
               struct error *error)
{
    int status = object_find_in(qp->object.context, handle, kind, result, error);

    if (status == 0)
        object_use(&qp->object, index, object_lookup(qp->object.client, handle, kind));
    return status;
}

static int open_send_side(struct qp *qp, const Verbsd__CreateQp *request,
                          struct device_qp_attr *attr, struct error *error)
{
    struct work_queue_shape shape = {
        .depth = qp->cap.max_send_wr,
        .max_sge = qp->cap.max_send_sge,
        .max_inline = qp->cap.max_inline_data,
    };
    int result = use(qp, 0, request->send_cq, KIND_CQ, &shape.cq, error);

    if (result < 0)
        return result;
    attr->pd = ((struct pd *)qp->object.owner.to)->hw;
    attr->send_cq = shape.cq->hw;
    attr->cap.max_send_wr = MAX(shape.depth, 1);
    attr->cap.max_send_sge = MAX(shape.max_sge, 1);
    attr->cap.max_inline_data = shape.max_inline;
    return work_queue_open(&qp->send, &qp->object, &shape, request->send_ring, error);
}

static int open_receive_side(struct qp *qp, const Verbsd__CreateQp *request,
                             struct device_qp_attr *attr, struct error *error)
{
    struct work_queue_shape shape = {
        .receives = true, .depth = qp->cap.max_recv_wr, .max_sge = qp->cap.max_recv_sge};
    int result = use(qp, 1, request->recv_cq, KIND_CQ, &qp->recv_cq, error);

    if (result < 0)
        return result;
    attr->recv_cq = qp->recv_cq->hw;
    if (!request->srq) {
        shape.cq = qp->recv_cq;
        attr->cap.max_recv_wr = MAX(shape.depth, 1);
        attr->cap.max_recv_sge = MAX(shape.max_sge, 1);
        return work_queue_open(&qp->recv, &qp->object, &shape, request->recv_ring, error);
    }
    result = use(qp, 2, request->srq, KIND_SRQ, &qp->srq, error);
    if (result < 0)
        return result;
    attr->srq = qp->srq->hw;
    return qp->srq->queue.cq ? refuse(error, EINVAL, "an XRC SRQ cannot be given to a QP") : 0;
}

static int make_qp(struct qp *qp, const Verbsd__CreateQp *request, struct error *error)
{
    struct context *context = qp->object.context;
    struct device_qp_attr attr = {.type = qp->type};
    int result = 0;

    qp->signals_all = request->sq_sig_all;
    if (qp->type == IBV_QPT_XRC_RECV) {
        attr.xrcd = ((struct xrcd *)qp->object.owner.to)->hw;
    } else {
        qp_cap_from_message(request->cap, &qp->cap);
        result = open_send_side(qp, request, &attr, error);
        if (result == 0 && qp->type != IBV_QPT_XRC_SEND)
            result = open_receive_side(qp, request, &attr, error);
        qp->cap.max_recv_wr = qp->recv.depth;
        qp->cap.max_recv_sge = qp->recv.max_sge;
    }
    if (result == 0)
        result = object_charge(&qp->object, RESOURCE_MAPPINGS,
                               2 * (uint64_t)context->device->mappings_per_queue, error);
    return result < 0 ? result : context->ops->create_qp(context->hw, &attr, qp, &qp->hw, error);
}

static int reply_created(struct call *call, struct qp *qp, int result)
{
    struct context *context = qp->object.context;

    if (result == 0) {
        qp->number = qp->hw->qp_num;
        /* Two holds on one XRC target share a number; either serves to explain it. */
        if (keymap_insert(&context->qps, &qp->number) == -ENOMEM) {
            context->ops->destroy_qp(qp->hw, &call->error);
            result = refuse_no_memory(&call->error);
        }
    }
    result = call_created(call, &qp->object, result);
    if (result == 0)
        call->reply.created->number = qp->number;
    return result;
}

int serve_create_qp(struct call *call, const Verbsd__CreateQp *request)
{
    uint32_t type = request->qp_type;
    struct qp *qp;
    int result;

    if (type == IBV_QPT_RAW_PACKET || type == IBV_QPT_DRIVER)
        return refuse(&call->error, EOPNOTSUPP, "raw packet and driver QPs are not offered");
    if (type != IBV_QPT_RC && type != IBV_QPT_UC && type != IBV_QPT_UD &&
        type != IBV_QPT_XRC_SEND && type != IBV_QPT_XRC_RECV)
        return refuse(&call->error, EINVAL, "QP type %u is unknown", type);
    result = qp_new(call, type == IBV_QPT_XRC_RECV ? request->xrcd : request->pd, type, &qp);
    return result < 0 ? result : reply_created(call, qp, make_qp(qp, request, &call->error));
}

int serve_open_qp(struct call *call, const Verbsd__OpenQp *request)
{
    const struct device_ops *ops;
    struct ibv_qp_attr attr;
    struct qp *qp;
    int result = qp_new(call, request->xrcd, IBV_QPT_XRC_RECV, &qp);

    if (result < 0)
        return result;
    ops = qp->object.context->ops;
    if (ops->open_qp)
        result = ops->open_qp(((struct xrcd *)qp->object.owner.to)->hw, request->qp_num, qp,
                              &qp->hw, &call->error);
    else
        result = context_lacks(qp->object.context, "opening a QP", &call->error);
    if (result == 0 && ops->query_qp(qp->hw, &attr, &call->error) == 0)
        qp_set_state(qp, attr.qp_state, NULL);
    return reply_created(call, qp, result);
}
