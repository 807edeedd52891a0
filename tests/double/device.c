/* The card, its contexts, and the objects that have no queue. */
#include "tests/double/card.h"

#include "proto/port_attr.h"

#include <endian.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#define GUID UINT64_C(0x0002c90300abcdef)
#define SPEED_XDR 256
#define MANY (1 << 18)

struct keymap card_regions;

/* libibverbs goes on looking in sysfs under the name that it first saw. */
static bool is_renamed(void)
{
    char name[IBV_SYSFS_NAME_MAX];

    return card_read_file("", "ibdev", name, sizeof(name));
}

static void make_sysfs_folder(const char *folder)
{
    char path[PATH_MAX];

    mkdir(folder, 0755);
    snprintf(path, sizeof(path), "%s/device", folder);
    mkdir(path, 0755);
    snprintf(path, sizeof(path), "%s/device/driver", folder);
    if (symlink(getenv("VERBS_DOUBLE_DRIVER") ?: "mlx5_core", path) < 0 && errno != EEXIST)
        abort();
}

struct ibv_device **ibv_get_device_list(int *count)
{
    const char *folder = getenv("VERBS_DOUBLE");
    struct {
        struct ibv_device *list[2], device;
    } *made = card_create("get_device_list", sizeof(*made));

    if (!made)
        return NULL;
    *count = folder != NULL;
    if (!folder)
        return made->list;
    made->list[0] = &made->device;
    made->device =
        (struct ibv_device){.node_type = IBV_NODE_CA, .name = "card0", .dev_name = "uverbs0"};
    snprintf(made->device.dev_path, sizeof(made->device.dev_path), "%s", folder);
    snprintf(made->device.ibdev_path, sizeof(made->device.ibdev_path), "%s/card0", folder);
    if (!is_renamed())
        make_sysfs_folder(made->device.ibdev_path);
    return made->list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return htobe64(GUID);
}

int ibv_get_device_index(struct ibv_device *device)
{
    return 0;
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    struct ibv_device_attr *plain = &attr->orig_attr;

    *attr = (struct ibv_device_attr_ex){.completion_timestamp_mask = UINT64_MAX,
                                        .hca_core_clock = 156250};
    plain->node_guid = plain->sys_image_guid = htobe64(GUID);
    plain->device_cap_flags = IBV_DEVICE_XRC | IBV_DEVICE_MEM_WINDOW |
                              IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS;
    plain->max_mr_size = UINT64_MAX;
    plain->page_size_cap = ~UINT64_C(0xfff);
    plain->max_pd = plain->max_mr = plain->max_mw = plain->max_ah = MANY;
    plain->max_cq = plain->max_cqe = plain->max_qp = plain->max_srq = MANY;
    plain->max_mcast_grp = plain->max_mcast_qp_attach = plain->max_total_mcast_qp_attach = MANY;
    plain->max_qp_wr = plain->max_srq_wr = 1 << 15;
    plain->max_sge = plain->max_sge_rd = plain->max_srq_sge = CARD_MAX_SGE;
    plain->max_qp_rd_atom = plain->max_qp_init_rd_atom = 16;
    plain->atomic_cap = IBV_ATOMIC_HCA;
    plain->max_pkeys = plain->phys_port_cnt = 1;
    return card_call("query_device_ex");
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t size)
{
    *attr = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = 2,
        .max_msg_sz = 1U << 30,
        .pkey_tbl_len = 1,
        .lid = CARD_LID,
        .active_width = 2,
        .active_speed = 128,
        .phys_state = 5,
        .link_layer = IBV_LINK_LAYER_INFINIBAND,
    };
    if (size >= sizeof(union whole_port_attr))
        ((union whole_port_attr *)attr)->active_speed_ex = SPEED_XDR;
    return card_call("query_port");
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    *entry = (struct ibv_gid_entry){
        .gid.global = {htobe64(UINT64_C(0xfe80) << 48), htobe64(GUID + index)},
        .gid_index = index,
        .port_num = port,
    };
    return index < 2 ? card_call("query_gid_ex") : EINVAL;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    *pkey = 0xffff;
    return card_call("query_pkey") || is_renamed() ? -1 : 0;
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    struct ibv_mw *mw = card_create("alloc_mw", sizeof(*mw));

    if (mw)
        *mw = (struct ibv_mw){pd->context, pd, card_new_number() << 8, 0, type};
    return mw;
}

static int dealloc_mw(struct ibv_mw *mw)
{
    return card_destroy("dealloc_mw", mw);
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
    struct ibv_xrcd *xrcd = card_create("open_xrcd", sizeof(*xrcd));

    if (xrcd)
        xrcd->context = context;
    return xrcd;
}

static int close_xrcd(struct ibv_xrcd *xrcd)
{
    return card_destroy("close_xrcd", xrcd);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct verbs_context *opened = card_create("open_device", sizeof(*opened));

    if (!opened)
        return NULL;
    *opened = (struct verbs_context){
        .sz = sizeof(*opened),
        .query_device_ex = query_device_ex,
        .query_port = query_port,
        .open_xrcd = open_xrcd,
        .close_xrcd = close_xrcd,
        .context = {.device = device,
                    .ops = {.alloc_mw = alloc_mw, .dealloc_mw = dealloc_mw},
                    .async_fd = eventfd(0, EFD_CLOEXEC),
                    .num_comp_vectors = 2,
                    .abi_compat = __VERBS_ABI_IS_EXTENDED},
    };
    card_set_cq_operations(opened);
    card_set_qp_operations(opened);
    card_set_work_operations(opened);
    return &opened->context;
}

int ibv_close_device(struct ibv_context *context)
{
    card_call("close_device");
    close(context->async_fd);
    free(verbs_get_ctx(context));
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *pd = card_create("alloc_pd", sizeof(*pd));

    if (pd)
        pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    return card_destroy("dealloc_pd", pd);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access)
{
    uint32_t key = card_new_number() << 8;
    struct card_mr *mr;
    char details[80];

    snprintf(details, sizeof(details), "%" PRIuPTR " %zu %" PRIu64 " %u", (uintptr_t)address,
             length, iova, access);
    mr = card_call_with("reg_mr", details) ? NULL : malloc(sizeof(*mr));
    if (!mr)
        return NULL;
    *mr = (struct card_mr){{pd->context, pd, address, length, 0, key, key}, iova, access};

    CARD_LOCKED;
    if (keymap_insert(&card_regions, &mr->verbs.lkey) == 0)
        return &mr->verbs;
    free(mr);
    return NULL;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    int result = card_call("dereg_mr");

    CARD_LOCKED;
    if (result == 0) {
        keymap_remove(&card_regions, &mr->lkey);
        free(mr);
    }
    return result;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    return card_create("create_ah", sizeof(struct ibv_ah));
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    return card_destroy("destroy_ah", ah);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    errno = EAGAIN;
    return -1;
}
