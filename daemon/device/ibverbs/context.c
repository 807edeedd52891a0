/* Opening, closing and querying a device. */
#include "daemon/device/ibverbs/backend.h"
#include "daemon/device/ibverbs/name.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define OFFERED_CAPABILITIES                                                                       \
    (IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_AUTO_PATH_MIG |              \
     IBV_DEVICE_CHANGE_PHY_PORT | IBV_DEVICE_UD_AV_PORT_ENFORCE | IBV_DEVICE_CURR_QP_STATE_MOD |   \
     IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |        \
     IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_XRC | IBV_DEVICE_MEM_MGT_EXTENSIONS |                      \
     IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B)

/* Copies what is offered, so that whatever a later libibverbs adds starts out masked. */
static int read_attributes(struct ibverbs_context *context)
{
    struct ibv_device_attr_ex *offered = &context->attributes;
    struct ibv_device_attr *plain = &offered->orig_attr;
    struct ibv_device_attr_ex all = {0};
    int result = verbs_status(ibv_query_device_ex(context->verbs, NULL, &all));

    *offered = (struct ibv_device_attr_ex){
        .orig_attr = all.orig_attr,
        .completion_timestamp_mask = all.completion_timestamp_mask,
        .hca_core_clock = all.hca_core_clock,
        .device_cap_flags_ex = all.orig_attr.device_cap_flags & OFFERED_CAPABILITIES,
        .phys_port_cnt_ex = all.orig_attr.phys_port_cnt,
    };
    plain->device_cap_flags &= OFFERED_CAPABILITIES;
    plain->max_raw_ipv6_qp = plain->max_raw_ethy_qp = 0;
    plain->max_fmr = plain->max_map_per_fmr = 0;
    plain->max_sge = MIN(plain->max_sge, BATCH_SGES);
    plain->max_sge_rd = MIN(plain->max_sge_rd, BATCH_SGES);
    plain->max_srq_sge = MIN(plain->max_srq_sge, BATCH_SGES);
    return result;
}

static int add_event_fd(struct device_context *context, int fd)
{
    int flags = fcntl(fd, F_GETFL);

    if (flags < 0 || fcntl(fd, F_SETFL, flags | O_NONBLOCK) < 0)
        return -errno;
    context->event_fds[context->event_fd_count++] = fd;
    return 0;
}

static int set_up(struct ibverbs_context *context, struct error *error)
{
    int result = read_attributes(context);

    if (result == 0)
        result = verbs_create(context->channel, ibv_create_comp_channel(context->verbs));
    if (result == 0)
        result = add_event_fd(&context->base, context->channel->fd);
    if (result == 0)
        result = add_event_fd(&context->base, context->verbs->async_fd);
    if (result < 0)
        return ibverbs_explain(context->base.device, result, error, "be set up");
    return ibverbs_decoy_init(context, error);
}

int ibverbs_open_context(struct device *base, uint64_t owner, const struct device_host *host,
                         void *user, struct device_context **opened, struct error *error)
{
    struct ibverbs_device *device = container_of(base, struct ibverbs_device, base);
    struct ibverbs_context *context;
    int result;

    if (base->unsupported)
        return refuse(error, EOPNOTSUPP, "%s cannot be used: %s", base->name, base->unsupported);
    context = calloc(1, sizeof(*context));
    if (!context)
        return refuse_no_memory(error);
    context->base = (struct device_context){.device = base, .host = host, .user = user};
    context->driver = device->driver;
    for (int kind = 0; kind < IBVERBS_KIND_COUNT; kind++)
        list_init(&context->objects[kind]);

    result = verbs_create(context->verbs, ibv_open_device(device->verbs));
    if (result < 0) {
        free(context);
        return ibverbs_explain(base, result, error, "be opened through /dev/infiniband/%s",
                               device->verbs->dev_name);
    }
    pthread_mutex_init(&context->regions_lock, NULL);
    result = set_up(context, error);
    if (result < 0) {
        ibverbs_close_context(&context->base);
        return result;
    }
    *opened = &context->base;
    return 0;
}

/* If the device refuses once more, the kernel destroys its object when the context closes. */
static void discard(struct ibverbs_context *context, struct ibverbs_object *object)
{
    struct error ignored;

    if (ibverbs_object_release(context, object, &ignored) < 0)
        object->any = NULL;

    switch (object->kind) {
    case IBVERBS_MW:
        ibverbs_dealloc_mw(&((struct ibverbs_mw *)object)->base, &ignored);
        break;
    case IBVERBS_QP:
        ibverbs_destroy_qp(&((struct ibverbs_qp *)object)->base, &ignored);
        break;
    case IBVERBS_SRQ:
        ibverbs_destroy_srq(&((struct ibverbs_srq *)object)->base, &ignored);
        break;
    case IBVERBS_CQ:
        ibverbs_destroy_cq(&((struct ibverbs_cq *)object)->base, &ignored);
        break;
    case IBVERBS_MR:
        ibverbs_dereg_mr(&((struct ibverbs_mr *)object)->base, &ignored);
        break;
    default:
        ibverbs_object_free(object);
    }
}

void ibverbs_close_context(struct device_context *base)
{
    struct ibverbs_context *context = context_of(base);

    for (int kind = 0; kind < IBVERBS_KIND_COUNT; kind++)
        list_for_each_safe (object, &context->objects[kind], struct ibverbs_object, link)
            discard(context, object);
    ibverbs_decoy_deinit(&context->decoy);
    if (context->channel) {
        /* libibverbs still counts the CQs that it could not destroy. */
        context->channel->refcnt = 0;
        ibv_destroy_comp_channel(context->channel);
    }
    ibv_close_device(context->verbs);
    pthread_mutex_destroy(&context->regions_lock);
    free(context);
}

int ibverbs_query_device(struct device_context *context, struct ibv_device_attr_ex *attr,
                         struct error *error)
{
    *attr = context_of(context)->attributes;
    return 0;
}

int ibverbs_check_port(const struct ibverbs_context *context, uint8_t port, struct error *error)
{
    unsigned count = context->attributes.orig_attr.phys_port_cnt;

    if (port < 1 || port > count)
        return refuse(error, EINVAL, "%s has no port %u; its ports are 1 to %u",
                      context->base.device->name, port, count);
    return 0;
}

int ibverbs_query_port(struct device_context *base, uint8_t port, struct ibv_port_attr *attr,
                       struct error *error)
{
    struct ibverbs_context *context = context_of(base);
    int result = ibverbs_check_port(context, port, error);

    if (result < 0)
        return result;
    result = verbs_status(ibv_query_port(context->verbs, port, attr));
    return ibverbs_explain(base->device, result, error, "query port %u", port);
}

int ibverbs_query_gid(struct device_context *base, uint8_t port, uint32_t index,
                      struct ibv_gid_entry *entry, struct error *error)
{
    struct ibverbs_context *context = context_of(base);
    int result = ibverbs_check_port(context, port, error);

    if (result < 0)
        return result;
    result = verbs_status(ibv_query_gid_ex(context->verbs, port, index, entry, 0));
    return ibverbs_explain(base->device, result, error, "read GID %u of port %u", index, port);
}

int ibverbs_query_pkey(struct device_context *base, uint8_t port, uint32_t index, __be16 *pkey,
                       struct error *error)
{
    struct ibv_port_attr attr;
    int result = ibverbs_query_port(base, port, &attr, error);

    if (result < 0)
        return result;
    if (index >= attr.pkey_tbl_len)
        return refuse(error, EINVAL, "P_Key index %u is outside the %u entries of port %u of %s",
                      index, attr.pkey_tbl_len, port, base->device->name);
    result = verbs_status(ibverbs_read_pkey(context_of(base)->verbs, port, (int)index, pkey));
    return ibverbs_explain(base->device, result, error, "read P_Key %u of port %u", index, port);
}
