/* Finds the host's devices and gives each the table of operations. */
#include "daemon/device/ibverbs/backend.h"
#include "daemon/device/ibverbs/name.h"

#include <endian.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A context holds its command, event and completion channel descriptors. */
#define DESCRIPTORS_PER_CONTEXT 3

/* One result of ibv_get_device_list(), which lasts as long as any device made from it. */
struct ibverbs_listing {
    struct ibv_device **devices;
    _Atomic unsigned references;
};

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

static const struct device_ops operations = {
    .release = release,
    .open_context = ibverbs_open_context,
    .close_context = ibverbs_close_context,
    .read_events = ibverbs_read_events,
    .query_device = ibverbs_query_device,
    .query_port = ibverbs_query_port,
    .query_gid = ibverbs_query_gid,
    .query_pkey = ibverbs_query_pkey,
    .alloc_pd = ibverbs_alloc_pd,
    .dealloc_pd = ibverbs_dealloc_pd,
    .reg_mr = ibverbs_reg_mr,
    .dereg_mr = ibverbs_dereg_mr,
    .alloc_mw = ibverbs_alloc_mw,
    .dealloc_mw = ibverbs_dealloc_mw,
    .create_cq = ibverbs_create_cq,
    .resize_cq = ibverbs_resize_cq,
    .destroy_cq = ibverbs_destroy_cq,
    .poll_cq = ibverbs_poll_cq,
    .req_notify_cq = ibverbs_req_notify_cq,
    .open_xrcd = ibverbs_open_xrcd,
    .close_xrcd = ibverbs_close_xrcd,
    .create_ah = ibverbs_create_ah,
    .destroy_ah = ibverbs_destroy_ah,
    .create_srq = ibverbs_create_srq,
    .set_srq_limit = ibverbs_set_srq_limit,
    .query_srq = ibverbs_query_srq,
    .destroy_srq = ibverbs_destroy_srq,
    .create_qp = ibverbs_create_qp,
    .open_qp = ibverbs_open_qp,
    .modify_qp = ibverbs_modify_qp,
    .query_qp = ibverbs_query_qp,
    .destroy_qp = ibverbs_destroy_qp,
    .attach_mcast = ibverbs_attach_mcast,
    .detach_mcast = ibverbs_detach_mcast,
    .post_send = ibverbs_post_send,
    .post_failure = ibverbs_post_failure,
    .ring_send = ibverbs_ring_send,
    .post_recv = ibverbs_post_recv,
    .post_srq_recv = ibverbs_post_srq_recv,
};

void ibverbs_prepare(void)
{
    /* Otherwise polling copies small messages to the address in the request, which is a client's.
     */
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

static bool read_attribute(const char *folder, const char *name, char *text, int size)
{
    char path[PATH_MAX];
    FILE *file;
    bool found;

    snprintf(path, sizeof(path), "%s/%s", folder, name);
    file = fopen(path, "re");
    if (!file)
        return false;
    found = fgets(text, size, file) != NULL;
    fclose(file);
    if (found)
        text[strcspn(text, "\n")] = '\0';
    return found;
}

struct ibv_device ibverbs_as_named_now(const struct ibv_device *device)
{
    struct ibv_device now = *device;
    char name[sizeof(now.name)], *last = strrchr(now.ibdev_path, '/');

    if (last && read_attribute(device->dev_path, "ibdev", name, sizeof(name))) {
        snprintf(now.name, sizeof(now.name), "%s", name);
        snprintf(last, sizeof(now.ibdev_path) - (size_t)(last - now.ibdev_path), "/%s", name);
    }
    return now;
}

int ibverbs_read_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    struct ibv_device now = ibverbs_as_named_now(context->device);
    char name[32], text[16];

    if (strcmp(now.name, context->device->name) == 0)
        return ibv_query_pkey(context, port, index, pkey);
    snprintf(name, sizeof(name), "ports/%u/pkeys/%d", port, index);
    if (!read_attribute(now.ibdev_path, name, text, sizeof(text)))
        return -1;
    *pkey = htobe16((uint16_t)strtoul(text, NULL, 16));
    return 0;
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
