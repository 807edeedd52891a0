/* soft0 as the daemon sees it: its attributes and its table of operations. */
#include "daemon/device/soft/cq.h"
#include "daemon/device/soft/multicast.h"
#include "daemon/device/soft/port.h"
#include "daemon/device/soft/progress.h"
#include "daemon/device/soft/qp.h"
#include "daemon/device/soft/receive.h"
#include "daemon/device/soft/send.h"

#include <endian.h>
#include <stdlib.h>
#include <unistd.h>

/* The GUID's first three bytes, which are no vendor's. */
#define VENDOR_ID (SOFT_GUID >> 40)

#define CAPABILITIES                                                                               \
    (IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |        \
     IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS |       \
     IBV_DEVICE_XRC)

#define ODP_DATAGRAM (IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV)
#define ODP_RELIABLE                                                                               \
    (ODP_DATAGRAM | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_ATOMIC)

static int query_device(struct device_context *context, struct ibv_device_attr_ex *attr,
                        struct error *error)
{
    *attr = (struct ibv_device_attr_ex){
        .completion_timestamp_mask = UINT64_MAX,
        .hca_core_clock = SOFT_CLOCK_KHZ,
        .device_cap_flags_ex = CAPABILITIES,
        .phys_port_cnt_ex = 1,
        .odp_caps = {IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
                     {ODP_RELIABLE, ODP_DATAGRAM | IBV_ODP_SUPPORT_WRITE, ODP_DATAGRAM}},
        .xrc_odp_caps = ODP_RELIABLE,
    };
    attr->orig_attr = (struct ibv_device_attr){
        .fw_ver = VERBSD_VERSION,
        .node_guid = context->device->guid,
        .sys_image_guid = context->device->guid,
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~((uint64_t)getpagesize() - 1),
        .vendor_id = VENDOR_ID,
        .max_qp = SOFT_MAX_QP,
        .max_qp_wr = SOFT_MAX_WR,
        .device_cap_flags = CAPABILITIES,
        .max_sge = SOFT_MAX_SGE,
        .max_sge_rd = SOFT_MAX_SGE,
        .max_cq = SOFT_MAX_CQ,
        .max_cqe = SOFT_MAX_CQE,
        .max_mr = SOFT_MAX_MR,
        .max_pd = SOFT_MAX_PD,
        .max_qp_rd_atom = SOFT_MAX_RD_ATOMIC,
        .max_res_rd_atom = SOFT_MAX_RD_ATOMIC * SOFT_MAX_QP,
        .max_qp_init_rd_atom = SOFT_MAX_RD_ATOMIC,
        .atomic_cap = IBV_ATOMIC_HCA,
        .max_mw = SOFT_MAX_MW,
        .max_mcast_grp = SOFT_MAX_ATTACHMENTS / SOFT_MAX_GROUP_MEMBERS,
        .max_mcast_qp_attach = SOFT_MAX_GROUP_MEMBERS,
        .max_total_mcast_qp_attach = SOFT_MAX_ATTACHMENTS,
        .max_ah = SOFT_MAX_AH,
        .max_srq = SOFT_MAX_SRQ,
        .max_srq_wr = SOFT_MAX_WR,
        .max_srq_sge = SOFT_MAX_SGE,
        .max_pkeys = SOFT_PKEY_TABLE_LENGTH,
        .phys_port_cnt = 1,
    };
    return 0;
}

/* None of these fails, when the kinds are taken in order. */
static int destroy_object(enum soft_kind kind, void *object, struct error *error)
{
    switch (kind) {
    case SOFT_QP:
        return soft_destroy_qp(object, error);
    case SOFT_SRQ:
        return soft_destroy_srq(object, error);
    case SOFT_MW:
        return soft_dealloc_mw(object, error);
    case SOFT_MR:
        return soft_dereg_mr(object, error);
    case SOFT_AH:
        return soft_destroy_ah(object, error);
    case SOFT_CQ:
        return soft_destroy_cq(object, error);
    case SOFT_XRCD:
        return soft_close_xrcd(object, error);
    default:
        return soft_dealloc_pd(object, error);
    }
}

static void ignore_queue(void *user)
{
}

static void ignore_event(void *context_user, const struct device_event *event)
{
}

static void close_context(struct device_context *context)
{
    /* The daemon may have freed what the user pointers of leftover objects point to. */
    static const struct device_host gone = {.cq_event = ignore_queue,
                                            .async_event = ignore_event,
                                            .refill_qp = ignore_queue,
                                            .refill_srq = ignore_queue};
    struct error error;

    context->host = &gone;
    for (unsigned kind = 0; kind < SOFT_KIND_COUNT; kind++) {
        for (void *object; (object = soft_object_any(context, kind));)
            destroy_object(kind, object, &error);
    }
    soft_context_free(context);
}

/* Events go straight to the host, so a context has no descriptor to read. */
static int read_events(struct device_context *context)
{
    return 0;
}

static void release(struct device *device)
{
    struct soft_device *soft = container_of(device, struct soft_device, base);

    fifo_pool_release(&soft->pool);
    timers_release(&soft->timers);
    free(soft);
}

static const struct device_ops soft_ops = {
    .release = release,
    .progress = soft_progress,
    .open_context = soft_open_context,
    .close_context = close_context,
    .read_events = read_events,
    .query_device = query_device,
    .query_port = soft_query_port,
    .query_gid = soft_query_gid,
    .query_pkey = soft_query_pkey,
    .alloc_pd = soft_alloc_pd,
    .dealloc_pd = soft_dealloc_pd,
    .reg_mr = soft_reg_mr,
    .dereg_mr = soft_dereg_mr,
    .exchange_keys = soft_exchange_keys,
    .alloc_mw = soft_alloc_mw,
    .dealloc_mw = soft_dealloc_mw,
    .create_cq = soft_create_cq,
    .resize_cq = soft_resize_cq,
    .destroy_cq = soft_destroy_cq,
    .poll_cq = soft_poll_cq,
    .req_notify_cq = soft_req_notify_cq,
    .open_xrcd = soft_open_xrcd,
    .close_xrcd = soft_close_xrcd,
    .create_ah = soft_create_ah,
    .destroy_ah = soft_destroy_ah,
    .create_srq = soft_create_srq,
    .set_srq_limit = soft_set_srq_limit,
    .query_srq = soft_query_srq,
    .destroy_srq = soft_destroy_srq,
    .create_qp = soft_create_qp,
    .open_qp = soft_open_qp,
    .modify_qp = soft_modify_qp,
    .query_qp = soft_query_qp,
    .destroy_qp = soft_destroy_qp,
    .attach_mcast = soft_attach_mcast,
    .detach_mcast = soft_detach_mcast,
    .post_send = soft_post_send,
    .post_failure = soft_post_failure,
    .ring_send = soft_ring_send,
    .post_recv = soft_post_recv,
    .post_srq_recv = soft_post_srq_recv,
};

struct device *soft_device_new(void)
{
    struct soft_device *soft = calloc(1, sizeof(*soft));

    if (!soft)
        return NULL;
    soft->base = (struct device){
        .ops = &soft_ops,
        .name = "soft0",
        .driver = "soft",
        .guid = htobe64(SOFT_GUID),
        .node_type = IBV_NODE_CA,
        .transport_type = IBV_TRANSPORT_IB,
        .kernel_index = -1,
        .tells_solicited = true,
        .pulls_receives = true,
        .copies = true,
    };
    list_init(&soft->ready_owners);
    list_init(&soft->stocked_srqs);
    list_init(&soft->owners);
    return &soft->base;
}
