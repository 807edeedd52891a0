/* Finding the host's devices, and opening, querying and closing them. */
#include "daemon/device/ibverbs/backend.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OFFERED_CAPABILITIES                                                                       \
    (IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR | IBV_DEVICE_AUTO_PATH_MIG |              \
     IBV_DEVICE_CHANGE_PHY_PORT | IBV_DEVICE_UD_AV_PORT_ENFORCE | IBV_DEVICE_CURR_QP_STATE_MOD |   \
     IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |        \
     IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_XRC | IBV_DEVICE_MEM_MGT_EXTENSIONS |                      \
     IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B)

/* A context holds its command, event and completion channel descriptors. */
#define DESCRIPTORS_PER_CONTEXT 3

/* One result of ibv_get_device_list(), which lasts as long as any device made from it. */
struct ibverbs_listing {
    struct ibv_device **devices;
    _Atomic unsigned references;
};

struct ibverbs_device {
    struct device base;
    const struct ibverbs_driver *driver;
    struct ibv_device *verbs;
    struct ibverbs_listing *listing; /* keeps `verbs` alive */
};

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
    return ibverbs_substitute_init(context, error);
}

/* If the device refuses once more, the kernel destroys its object when the context closes. */
static void discard(struct ibverbs_context *context, struct ibverbs_object *object)
{
    struct error ignored;

    if (ibverbs_object_release(context, object, &ignored) < 0)
        object->any = NULL;

    switch (object->kind) {
    case KIND_MW:
        ibverbs_dealloc_mw(&((struct ibverbs_mw *)object)->base, &ignored);
        break;
    case KIND_QP:
        ibverbs_destroy_qp(&((struct ibverbs_qp *)object)->base, &ignored);
        break;
    case KIND_SRQ:
        ibverbs_destroy_srq(&((struct ibverbs_srq *)object)->base, &ignored);
        break;
    case KIND_CQ:
        ibverbs_destroy_cq(&((struct ibverbs_cq *)object)->base, &ignored);
        break;
    case KIND_MR:
        ibverbs_dereg_mr(&((struct ibverbs_mr *)object)->base, &ignored);
        break;
    default:
        ibverbs_object_free(object);
    }
}

static void close_context(struct device_context *base)
{
    static const enum kind order[] = {KIND_MW, KIND_QP, KIND_AH,   KIND_SRQ,
                                      KIND_CQ, KIND_MR, KIND_XRCD, KIND_PD};
    struct ibverbs_context *context = context_of(base);

    for (size_t i = 0; i < ARRAY_SIZE(order); i++)
        list_for_each_safe (object, &context->objects[order[i]], struct ibverbs_object, link)
            discard(context, object);
    ibverbs_substitute_deinit(&context->substitute);
    if (context->channel) {
        /* libibverbs still counts the CQs that it could not destroy. */
        context->channel->refcnt = 0;
        ibv_destroy_comp_channel(context->channel);
    }
    ibv_close_device(context->verbs);
    pthread_mutex_destroy(&context->regions_lock);
    free(context);
}

static int open_context(struct device *base, struct share *owner,
                        const struct device_callbacks *callbacks, void *user,
                        struct device_context **opened, struct error *error)
{
    struct ibverbs_device *device = container_of(base, struct ibverbs_device, base);
    struct ibverbs_context *context;
    int result;

    if (base->unsupported)
        return refuse(error, EOPNOTSUPP, "%s cannot be used: %s", base->name, base->unsupported);
    context = calloc(1, sizeof(*context));
    if (!context)
        return refuse_no_memory(error);
    context->base = (struct device_context){.device = base, .callbacks = callbacks, .user = user};
    context->driver = device->driver;
    for (int kind = 0; kind < KIND_COUNT; kind++)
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
        close_context(&context->base);
        return result;
    }
    *opened = &context->base;
    return 0;
}

static int query_device(struct device_context *context, struct ibv_device_attr_ex *attr,
                        struct error *error)
{
    *attr = context_of(context)->attributes;
    return 0;
}

static int query_port(struct device_context *base, uint8_t port, struct ibv_port_attr *attr,
                      struct error *error)
{
    struct ibverbs_context *context = context_of(base);
    int result = ibverbs_check_port(context, port, error);

    if (result < 0)
        return result;
    result = verbs_status(ibv_query_port(context->verbs, port, attr));
    return ibverbs_explain(base->device, result, error, "query port %u", port);
}

static int query_gid(struct device_context *base, uint8_t port, uint32_t index,
                     struct ibv_gid_entry *entry, struct error *error)
{
    struct ibverbs_context *context = context_of(base);
    int result = ibverbs_check_port(context, port, error);

    if (result < 0)
        return result;
    result = verbs_status(ibv_query_gid_ex(context->verbs, port, index, entry, 0));
    return ibverbs_explain(base->device, result, error, "read GID %u of port %u", index, port);
}

static int query_pkey(struct device_context *base, uint8_t port, uint32_t index, __be16 *pkey,
                      struct error *error)
{
    struct ibv_port_attr attr;
    int result = query_port(base, port, &attr, error);

    if (result < 0)
        return result;
    if (index >= attr.pkey_tbl_len)
        return refuse(error, EINVAL, "P_Key index %u is outside the %u entries of port %u of %s",
                      index, attr.pkey_tbl_len, port, base->device->name);
    result = verbs_status(ibverbs_read_pkey(context_of(base)->verbs, port, (int)index, pkey));
    return ibverbs_explain(base->device, result, error, "read P_Key %u of port %u", index, port);
}

static void listing_free(struct ibverbs_listing *listing)
{
    ibv_free_device_list(listing->devices);
    free(listing);
}

static void release(struct device *base)
{
    struct ibverbs_device *device = container_of(base, struct ibverbs_device, base);

    if (--device->listing->references == 0)
        listing_free(device->listing);
    free(device);
}

#define SET_OPERATION(name) .name = ibverbs_##name,

static const struct device_ops operations = {
    .release = release,
    .open_context = open_context,
    .close_context = close_context,
    .query_device = query_device,
    .query_port = query_port,
    .query_gid = query_gid,
    .query_pkey = query_pkey,
    IBVERBS_OPERATIONS(SET_OPERATION) /* all the others */
};

void ibverbs_prepare(void)
{
    /* Otherwise polling copies small messages to the address in the request, a client's. */
    setenv("MLX5_SCATTER_TO_CQE", "0", 1);
    /* Workers and the loop use a context at the same time. */
    unsetenv("MLX5_SINGLE_THREADED");
    /*
     * With either of these, a destroy that gets EIO goes on to wait for as many acknowledgements as
     * an unwritten reply holds, perhaps for ever. object.c deals with EIO instead.
     */
    unsetenv("RDMAV_ALLOW_DISASSOC_DESTROY");
    unsetenv("MLX4_DEVICE_FATAL_CLEANUP");
}

static struct device *device_new(struct ibverbs_listing *listing, struct ibv_device *verbs)
{
    struct ibverbs_device *device = calloc(1, sizeof(*device));
    struct ibv_device now = ibverbs_as_named_now(verbs);
    struct device *base;

    if (!device)
        return NULL;
    base = &device->base;
    device->verbs = verbs;
    device->listing = listing;
    device->driver = ibverbs_identify(&now, base->driver, sizeof(base->driver));

    base->ops = &operations;
    snprintf(base->name, sizeof(base->name), "%s", now.name);
    base->guid = ibv_get_device_guid(verbs);
    base->node_type = verbs->node_type;
    base->transport_type = verbs->transport_type;
    base->kernel_index = ibv_get_device_index(verbs);
    base->unsupported = device->driver->unsupported;
    base->blocks = true;
    base->descriptors_per_context = DESCRIPTORS_PER_CONTEXT;
    base->mappings_per_context = device->driver->mappings_per_context;
    base->mappings_per_queue = device->driver->mappings_per_queue;
    return base;
}

static struct device **devices_new(struct ibverbs_listing *listing, int count)
{
    struct device **devices = calloc((size_t)count, sizeof(struct device *));

    for (int made = 0; devices && made < count; made++) {
        devices[made] = device_new(listing, listing->devices[made]);
        if (devices[made])
            continue;
        while (made-- > 0)
            free(container_of(devices[made], struct ibverbs_device, base));
        free(devices);
        return NULL;
    }
    return devices;
}

int ibverbs_scan(struct device ***devices, struct error *error)
{
    struct ibverbs_listing *listing = calloc(1, sizeof(*listing));
    int count = 0, result;

    *devices = NULL;
    if (!listing)
        return refuse_no_memory(error);
    result = verbs_create(listing->devices, ibv_get_device_list(&count));
    if (result < 0) {
        free(listing);
        if (result == -ENOSYS) /* the kernel has no RDMA support */
            return 0;
        return refuse(error, -result, "cannot list the RDMA devices: %s", strerror(-result));
    }

    listing->references = (unsigned)count;
    *devices = count > 0 ? devices_new(listing, count) : NULL;
    if (*devices)
        return count;
    listing_free(listing);
    return count > 0 ? refuse_no_memory(error) : 0;
}
