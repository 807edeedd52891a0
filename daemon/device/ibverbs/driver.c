#include "daemon/device/ibverbs/driver.h"

#include "util/macros.h"

#include <endian.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LARGEST_MLX_PAGE (UINT64_C(1) << 31)

/* docs/providers.md lists what to look for in a provider before it is added here. */
static const struct ibverbs_driver drivers[] = {
    {
        .name = "rxe",
        .mappings_per_queue = 1,
        .unbind_needs_mr = true,
        .lazy_flush = true,
        .mishandles_windows = true,
        .errors_end_retries = true,
        .kernel_invalidate_flag = true,
    },
    /* The mappings are estimates: doorbell pages, and queues large enough for malloc() to map. */
    {
        .name = "mlx4",
        .mappings_per_context = 4,
        .mappings_per_queue = 2,
        /* As large as the address and the bus address agree: mlx4_ib_umem_calc_optimal_mtt_size. */
        .largest_page = LARGEST_MLX_PAGE,
        .unbind_needs_mr = true,
    },
    {
        .name = "mlx5",
        .mappings_per_context = 16,
        .mappings_per_queue = 2,
        /* Before Linux 5.11, as large as both are aligned, up to the length: mlx5_ib_cont_pages. */
        .largest_page = LARGEST_MLX_PAGE,
        .page_within_length = true,
    },
    {
        .name = "irdma",
        .mappings_per_context = 2,
        .mappings_per_queue = 4,
        .unbind_needs_mr = true,
    },
    {
        .name = "bnxt_re",
        .unsupported = "the bnxt_re provider follows a null pointer when it flushes a QP that has "
                       "an SRQ, which would let a client crash the daemon",
    },
    {
        .name = "qedr",
        .unsupported = "the qedr provider uses a destroyed QP when it polls a completion of it, "
                       "which would let a client corrupt the daemon's memory",
    },
    {
        .name = "siw",
        .unsupported = "siw ignores the address that a region is registered under, so clients' "
                       "addresses would not reach their memory",
    },
    {
        .name = "hns",
        .unsupported = "the hns provider copies small messages to the address in a receive "
                       "request, which would let a client write to the daemon's memory",
    },
};

static const struct ibverbs_driver unreviewed = {
    .unsupported = "its provider is not one that is known to be safe with addresses from another "
                   "process (rxe, mlx4, mlx5 and irdma with RoCE are)",
};

/* These RDMA drivers hang on a device that belongs to the network driver. */
static const char *rdma_driver_above(const char *name)
{
    static const struct {
        const char *network, *rdma;
    } pairs[] = {{"ice", "irdma"}, {"bnxt_en", "bnxt_re"}, {"qede", "qedr"}};

    for (size_t i = 0; i < ARRAY_SIZE(pairs); i++)
        if (strcmp(name, pairs[i].network) == 0)
            return pairs[i].rdma;
    return name;
}

/* libibverbs does not tell, and a device's own name is the administrator's choice. */
static void read_driver_name(const struct ibv_device *device, char *name, size_t size)
{
    char path[IBV_SYSFS_PATH_MAX + 16], target[PATH_MAX];
    const char *found = "unknown";
    ssize_t length;

    snprintf(path, sizeof(path), "%s/device/driver", device->ibdev_path);
    length = readlink(path, target, sizeof(target) - 1);
    if (length > 0) {
        target[length] = '\0';
        found = basename(target);
        if (device->transport_type == IBV_TRANSPORT_IB)
            found = rdma_driver_above(found);
    }

    /* The software devices have no driver of their own there. Only rxe has this attribute. */
    snprintf(path, sizeof(path), "%s/parent", device->ibdev_path);
    if (device->transport_type == IBV_TRANSPORT_IB && access(path, F_OK) == 0)
        found = "rxe";
    else if (device->transport_type == IBV_TRANSPORT_IWARP && length <= 0)
        found = "siw";
    snprintf(name, size, "%.*s", (int)size - 1, found);
}

const struct ibverbs_driver *ibverbs_identify(const struct ibv_device *device, char *name,
                                              size_t size)
{
    read_driver_name(device, name, size);
    for (size_t i = 0; i < ARRAY_SIZE(drivers); i++) {
        /* Older kernels show the network card's driver for a siw device on top of it. */
        bool borrowed = !drivers[i].unsupported && device->transport_type != IBV_TRANSPORT_IB;

        /* The kernel's names go on after the provider's: mlx5_core, mlx5_core.sf, hns3. */
        if (strncmp(name, drivers[i].name, strlen(drivers[i].name)) == 0 && !borrowed) {
            snprintf(name, size, "%s", drivers[i].name);
            return &drivers[i];
        }
    }
    return &unreviewed;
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
