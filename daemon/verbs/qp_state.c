/* Modifying and querying QPs. */
#include "daemon/datapath/completion.h"
#include "daemon/datapath/failure.h"
#include "daemon/datapath/work_queue.h"
#include "daemon/verbs/fabric.h"
#include "daemon/verbs/qp.h"
#include "daemon/verbs/verbs.h"
#include "proto/convert.h"

#include <string.h>

#define KNOWN_MASK ((IBV_QP_DEST_QPN * 2 - 1) | IBV_QP_RATE_LIMIT)

static int check_paths(const struct qp *qp, const struct ibv_qp_attr *attr, unsigned mask,
                       struct error *error)
{
    const struct context *context = qp->object.context;
    uint8_t port = mask & IBV_QP_PORT ? attr->port_num : qp->path.port;
    uint16_t pkey_index = mask & IBV_QP_PKEY_INDEX ? attr->pkey_index : qp->path.pkey_index;
    int result = 0;

    if (mask & (IBV_QP_PORT | IBV_QP_PKEY_INDEX))
        result = fabric_check_pkey(context, port, pkey_index, error);
    if (result == 0 && (mask & IBV_QP_AV))
        result = fabric_check_address(qp->object.client, &attr->ah_attr, error);
    if (result < 0 || !(mask & IBV_QP_ALT_PATH))
        return result;
    result = fabric_check_pkey(context, attr->alt_port_num, attr->alt_pkey_index, error);
    return result < 0 ? result : fabric_check_address(qp->object.client, &attr->alt_ah_attr, error);
}

static int modify_on_device(struct call *call)
{
    struct qp *qp = call->subject;

    return qp->object.context->ops->modify_qp(qp->hw, &call->saved.modify.attr,
                                              call->saved.modify.mask, &call->error);
}

static int note_modified(struct call *call, int result)
{
    const struct ibv_qp_attr *attr = &call->saved.modify.attr;
    unsigned mask = call->saved.modify.mask;
    struct qp *qp = call->subject;

    if (result < 0)
        return result;
    if (mask & IBV_QP_PORT)
        qp->path.port = attr->port_num;
    if (mask & IBV_QP_PKEY_INDEX)
        qp->path.pkey_index = attr->pkey_index;
    if (mask & IBV_QP_AV)
        qp->path.address = attr->ah_attr;
    if (mask & IBV_QP_DEST_QPN)
        qp->path.qp_num = attr->dest_qp_num;
    if (!(mask & IBV_QP_STATE))
        return 0;
    if (attr->qp_state == IBV_QPS_RESET) {
        qp_purge_completions(qp);
        memset(&qp->path, 0, sizeof(qp->path));
    }
    qp_set_state(qp, attr->qp_state, "its owner moved it to ERR");
    return 0;
}

int serve_modify_qp(struct call *call, const Verbsd__ModifyQp *request)
{
    struct ibv_qp_attr *attr = &call->saved.modify.attr;
    const char *misfit = qp_attr_from_message(request->attr, attr);
    unsigned mask = request->attr_mask;
    struct qp *qp;
    int result = call_find(call, request->qp, KIND_QP, &qp);

    if (result < 0)
        return result;
    if (misfit)
        return refuse(&call->error, EINVAL, "the value of %s does not fit", misfit);
    if (mask & ~KNOWN_MASK)
        return refuse(&call->error, EINVAL, "attr_mask bits %#x are unknown", mask & ~KNOWN_MASK);
    if (mask & IBV_QP_CAP)
        return refuse(&call->error, EOPNOTSUPP, "resizing a QP (IBV_QP_CAP) is not offered");
    if ((mask & IBV_QP_STATE) && (unsigned)attr->qp_state > IBV_QPS_ERR)
        return refuse(&call->error, EINVAL, "QP state %u is unknown", attr->qp_state);
    result = check_paths(qp, attr, mask, &call->error);
    if (result < 0)
        return result;

    /* Receives may rest in the ring until the device wants them, and must not outlast a reset. */
    if ((mask & IBV_QP_STATE) && attr->qp_state == IBV_QPS_RESET) {
        work_queue_catch_up(&qp->recv);
        if (qp->srq)
            cq_catch_up(qp->recv_cq);
    }
    call->subject = qp;
    call->saved.modify.mask = mask;
    return call_run(call,
                    qp->object.context->device->blocks && (mask & (IBV_QP_AV | IBV_QP_ALT_PATH)),
                    modify_on_device, note_modified);
}

int serve_query_qp(struct call *call, const Verbsd__Target *request)
{
    static struct ibv_qp_attr attr;
    static struct qp_attr_message message;
    struct qp *qp;
    int result = call_find(call, request->handle, KIND_QP, &qp);

    if (result < 0 || (result = qp->object.context->ops->query_qp(qp->hw, &attr, &call->error)) < 0)
        return result;
    if (attr.qp_state != qp->state)
        qp_set_state(qp, attr.qp_state, NULL);
    attr.cap = qp->cap;
    qp_attr_to_message(&attr, &message);
    call_set_reply(call, QP_ATTR, qp_attr, &message.attr);
    return 0;
}
