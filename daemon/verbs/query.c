/* Queries of a device and its ports. */
#include "daemon/core/settings.h"
#include "daemon/verbs/verbs.h"
#include "proto/convert.h"
#include "proto/ring.h"

#include <endian.h>

static void clamp(int *value, uint64_t limit)
{
    if ((uint64_t)*value > limit)
        *value = (int)MIN(limit, INT32_MAX);
}

static uint64_t allowance(const struct client *client, enum resource resource)
{
    return MIN(client->quota.of[resource], settings_ceilings()->of[resource]);
}

static void clamp_limits(const struct client *client, struct ibv_device_attr *attr)
{
    clamp(&attr->max_pd, allowance(client, RESOURCE_PDS));
    clamp(&attr->max_mr, allowance(client, RESOURCE_MRS));
    clamp(&attr->max_mw, allowance(client, RESOURCE_MWS));
    clamp(&attr->max_cq, allowance(client, RESOURCE_CQS));
    clamp(&attr->max_ah, allowance(client, RESOURCE_AHS));
    clamp(&attr->max_srq, allowance(client, RESOURCE_SRQS));
    clamp(&attr->max_qp, allowance(client, RESOURCE_QPS));
    clamp(&attr->max_mcast_grp, allowance(client, RESOURCE_MULTICAST_GROUPS));
    clamp(&attr->max_total_mcast_qp_attach, allowance(client, RESOURCE_MULTICAST_GROUPS));
    attr->max_mr_size = MIN(attr->max_mr_size, allowance(client, RESOURCE_REGISTERED_BYTES));

    clamp(&attr->max_cqe, RING_MAX_CQ_DEPTH);
    clamp(&attr->max_qp_wr, RING_MAX_WORK_DEPTH);
    clamp(&attr->max_srq_wr, RING_MAX_WORK_DEPTH);
    clamp(&attr->max_sge, RING_MAX_SGE);
    clamp(&attr->max_sge_rd, RING_MAX_SGE);
    clamp(&attr->max_srq_sge, RING_MAX_SGE);
}

int serve_query_device(struct call *call, const Verbsd__Target *request)
{
    static struct ibv_device_attr_ex attr;
    static Verbsd__DeviceAttr message;
    struct context *context;
    int result = call_find(call, request->handle, KIND_CONTEXT, &context);

    if (result < 0 || (result = context->ops->query_device(context->hw, &attr, &call->error)) < 0)
        return result;
    clamp_limits(call->client, &attr.orig_attr);
    device_attr_to_message(&attr, &message);
    call_set_reply(call, DEVICE_ATTR, device_attr, &message);
    return 0;
}

static int query_port_with(struct call *call, const Verbsd__QueryPort *request, call_work *work,
                           call_finish *finish)
{
    struct context *context;
    int result;

    if (request->port_num > UINT8_MAX)
        return refuse(&call->error, EINVAL, "there is no port %u", request->port_num);
    result = call_find(call, request->context, KIND_CONTEXT, &context);
    if (result < 0)
        return result;
    call->subject = context;
    call->saved.port.number = request->port_num;
    call->saved.port.index = request->index;
    return call_run(call, context->device->blocks, work, finish);
}

static int read_port(struct call *call)
{
    struct context *context = call->subject;

    return context->ops->query_port(context->hw, call->saved.port.number, &call->saved.port.attr,
                                    &call->error);
}

static int reply_port(struct call *call, int result)
{
    static Verbsd__PortAttr message;

    if (result < 0)
        return result;
    port_attr_to_message(&call->saved.port.attr, &message);
    call_set_reply(call, PORT_ATTR, port_attr, &message);
    return 0;
}

int serve_query_port(struct call *call, const Verbsd__QueryPort *request)
{
    return query_port_with(call, request, read_port, reply_port);
}

static int read_gid(struct call *call)
{
    struct context *context = call->subject;

    return context->ops->query_gid(context->hw, call->saved.port.number, call->saved.port.index,
                                   &call->saved.port.gid, &call->error);
}

static int reply_gid(struct call *call, int result)
{
    static Verbsd__GidEntry message;
    uint32_t index = call->saved.port.index;

    if (result < 0)
        return result;
    /* As good as empty, so that a program that searches the table finds one that it may use. */
    if (!config_allows(settings(), &call->client->identity, FABRIC_GID_INDEX, index))
        return refuse(&call->error, ENODATA, "GID index %u is not among the tenant's gid_indexes",
                      index);
    gid_entry_to_message(&call->saved.port.gid, &message);
    call_set_reply(call, GID_ENTRY, gid_entry, &message);
    return 0;
}

int serve_query_gid(struct call *call, const Verbsd__QueryPort *request)
{
    return query_port_with(call, request, read_gid, reply_gid);
}

static int read_pkey(struct call *call)
{
    struct context *context = call->subject;

    return context->ops->query_pkey(context->hw, call->saved.port.number, call->saved.port.index,
                                    &call->saved.port.pkey, &call->error);
}

static int reply_pkey(struct call *call, int result)
{
    if (result == 0)
        call_set_reply(call, PKEY, pkey, be16toh(call->saved.port.pkey));
    return result;
}

int serve_query_pkey(struct call *call, const Verbsd__QueryPort *request)
{
    return query_port_with(call, request, read_pkey, reply_pkey);
}
