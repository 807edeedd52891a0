/* The double's devices, contexts and memory. */
#include "tests/unit/ibverbs/double.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port

struct verbs_double verbs;

int double_call(const char *name)
{
    size_t used = strlen(verbs.calls);

    snprintf(verbs.calls + used, sizeof(verbs.calls) - used, "%s ", name);
    if (!verbs.failing || strcmp(verbs.failing, name) != 0)
        return 0;
    verbs.failing = NULL;
    if (verbs.failing_errno)
        errno = verbs.failing_errno;
    return verbs.failing_return;
}

void *double_create(const char *name, size_t size)
{
    void *object;

    if (double_call(name))
        return NULL;
    object = calloc(1, size);
    if (!object)
        abort();
    verbs.live_objects++;
    return object;
}

int double_destroy(const char *name, void *object)
{
    int result = double_call(name);

    if (result == EIO)
        verbs.lost[verbs.lost_count++] = object;
    if (result == 0) {
        verbs.live_objects--;
        free(object);
    }
    return result;
}

struct ibv_device **ibv_get_device_list(int *count)
{
    struct ibv_device **list = double_create("get_device_list", 4 * sizeof(struct ibv_device *));

    for (*count = 0; list && *count < verbs.device_count; ++*count)
        list[*count] = &verbs.device;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    double_destroy("free_device_list", list);
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return 0x1122334455667788;
}

int ibv_get_device_index(struct ibv_device *device)
{
    return 7;
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    *attr = verbs.attributes;
    return double_call("query_device_ex");
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    return EOPNOTSUPP;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    ((struct ibv_port_attr *)attr)->pkey_tbl_len = 1;
    return double_call("query_port");
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    return double_call("query_gid_ex");
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    return double_call("query_pkey");
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    struct ibv_mw *mw = double_create("alloc_mw", sizeof(*mw));

    if (mw)
        *mw = (struct ibv_mw){pd->context, pd, ++verbs.last_number << 8, 0, type};
    return mw;
}

static int dealloc_mw(struct ibv_mw *mw)
{
    return double_destroy("dealloc_mw", mw);
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
    verbs.xrcd_attr = *attr;
    verbs.xrcd = double_create("open_xrcd", sizeof(*verbs.xrcd));
    if (verbs.xrcd)
        verbs.xrcd->context = context;
    return verbs.xrcd;
}

static int close_xrcd(struct ibv_xrcd *xrcd)
{
    return double_destroy("close_xrcd", xrcd);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct verbs_context *opened = double_create("open_device", sizeof(*opened));

    if (!opened)
        return NULL;
    opened->context.device = device;
    opened->sz = sizeof(*opened);
    opened->query_device_ex = query_device_ex;
    opened->open_xrcd = open_xrcd;
    opened->close_xrcd = close_xrcd;
    opened->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
    opened->context.async_fd = eventfd(0, 0);
    opened->context.num_comp_vectors = 2;
    opened->context.ops.alloc_mw = alloc_mw;
    opened->context.ops.dealloc_mw = dealloc_mw;
    double_set_queue_operations(opened);
    return &opened->context;
}

int ibv_close_device(struct ibv_context *context)
{
    close(context->async_fd);
    return double_destroy("close_device", verbs_get_ctx(context));
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct ibv_comp_channel *channel = double_create("create_comp_channel", sizeof(*channel));

    if (channel)
        channel->fd = eventfd(0, 0);
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    if (channel->refcnt > 0)
        return EBUSY;
    close(channel->fd);
    return double_destroy("destroy_comp_channel", channel);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    verbs.pd = double_create("alloc_pd", sizeof(*verbs.pd));
    if (verbs.pd)
        verbs.pd->context = context;
    return verbs.pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    return double_destroy("dealloc_pd", pd);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    struct ibv_mr *mr = double_create("reg_mr_iova2", sizeof(*mr));

    verbs.iova = iova;
    verbs.access = access;
    if (!mr)
        return NULL;
    mr->pd = pd;
    mr->lkey = mr->rkey = ++verbs.last_number << 8;
    if (!verbs.first_mr)
        verbs.first_mr = mr;
    return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    return double_destroy("dereg_mr", mr);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    return double_create("create_ah", sizeof(struct ibv_ah));
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    return double_destroy("destroy_ah", ah);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    errno = verbs.no_event_errno;
    if (verbs.events_read == verbs.event_count)
        return -1;
    *event = verbs.events[verbs.events_read++];
    verbs.unacknowledged++;
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    verbs.unacknowledged--;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
    errno = verbs.no_event_errno;
    if (!verbs.notified_cq)
        return -1;
    *cq = verbs.notified_cq;
    *cq_context = (*cq)->cq_context;
    verbs.notified_cq = NULL;
    verbs.unacknowledged++;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    verbs.unacknowledged -= (int)count;
}

const char *ibv_event_type_str(enum ibv_event_type type)
{
    return "some event";
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    return "some status";
}
