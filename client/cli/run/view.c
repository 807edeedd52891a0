/* The host view: the daemon's devices, as /dev and /sys would show them. */
#include "client/compat/view/view.h"
#include "client/cli/run/parts.h"
#include "proto/names.h"
#include "util/macros.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <net/if.h>
#include <rdma/ib_user_verbs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void check(struct file_tree *tree, int result)
{
    if (result < 0 && !tree->error)
        tree->error = errno;
}

/* Gives the whole path, to free. A folder that cannot be made fails the call that follows. */
static char *make_parents(const struct file_tree *tree, const char *path)
{
    char *whole = format_text("%s%s", tree->root, path);

    for (char *slash = whole + strlen(tree->root); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(whole, 0755);
        *slash = '/';
    }
    return whole;
}

static void file_tree_make_folder(struct file_tree *tree, const char *path)
{
    char *whole = make_parents(tree, path);

    check(tree, mkdir(whole, 0755));
    free(whole);
}

static void file_tree_link(struct file_tree *tree, const char *path, const char *target)
{
    char *whole = make_parents(tree, path);

    check(tree, symlink(target, whole));
    free(whole);
}

void file_tree_write(struct file_tree *tree, const char *path, const char *format, ...)
{
    char *whole = make_parents(tree, path);
    int fd = open(whole, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0444);
    va_list values;

    check(tree, fd);
    if (fd >= 0) {
        va_start(values, format);
        check(tree, vdprintf(fd, format, values));
        va_end(values);
        check(tree, dprintf(fd, "\n"));
        close(fd);
    }
    free(whole);
}

#define NAME_IN(names, value)                                                                      \
    ((value) < ARRAY_SIZE(names) && (names)[value] ? (names)[value] : "<unknown>")

static const char *const node_types[] = {
    [IBV_NODE_CA] = "CA",
    [IBV_NODE_SWITCH] = "switch",
    [IBV_NODE_ROUTER] = "router",
    [IBV_NODE_RNIC] = "RNIC",
    [IBV_NODE_USNIC] = "usNIC",
    [IBV_NODE_USNIC_UDP] = "usNIC UDP",
    [IBV_NODE_UNSPECIFIED] = "unspecified",
};

static const char *const physical_states[] = {
    [1] = "Sleep",  [2] = "Polling",           [3] = "Disabled", [4] = "PortConfigurationTraining",
    [5] = "LinkUp", [6] = "LinkErrorRecovery", [7] = "Phy Test",
};

/* By the number of the bit that active_width or active_speed has set. */
static const unsigned widths[] = {1, 4, 8, 12, 2};
static const struct {
    const char *name;
    double lane_gbits;
} speeds[] = {{"SDR", 2.5}, {"DDR", 5},  {"QDR", 10}, {"FDR10", 10},
              {"FDR", 14},  {"EDR", 25}, {"HDR", 50}, {"NDR", 100}};

struct writer {
    struct file_tree *tree;
    struct verbsd *session;
    verbsd_context context;
    const char *folder;
};

#define WRITE(writer, name, ...)                                                                   \
    do {                                                                                           \
        char *path = format_text("%s/%s", (writer)->folder, name);                                 \
                                                                                                   \
        file_tree_write((writer)->tree, path, __VA_ARGS__);                                        \
        free(path);                                                                                \
    } while (0)

/* Whether `folder`, on the host, is that of the device with this GUID. */
static bool sysfs_has_guid(const char *folder, __be64 guid)
{
    char *path = format_text("%s/node_guid", folder), text[sizeof("0000:0000:0000:0000")];
    FILE *file = fopen(path, "re");
    bool same =
        file && fgets(text, sizeof(text), file) && strcmp(text, guid_word(be64toh(guid)).text) == 0;

    if (file)
        fclose(file);
    free(path);
    return same;
}

static void write_rate(const struct writer *port, const struct ibv_port_attr *attr)
{
    unsigned width = ffs(attr->active_width) - 1, speed = ffs(attr->active_speed) - 1;

    if (width < ARRAY_SIZE(widths) && speed < ARRAY_SIZE(speeds))
        WRITE(port, "rate", "%g Gb/sec (%uX %s)", widths[width] * speeds[speed].lane_gbits,
              widths[width], speeds[speed].name);
}

/* An empty entry is zeroes, and has no attributes. */
static void write_gid(const struct writer *port, uint8_t number, int index)
{
    struct ibv_gid_entry entry = {0};
    bool is_set =
        verbsd_query_gid(port->session, port->context, number, index, &entry, sizeof(entry)) == 0;
    char net_device[IF_NAMESIZE];

    WRITE(port, word_of("gids/%d", index).text, "%s:%s",
          guid_word(be64toh(entry.gid.global.subnet_prefix)).text,
          guid_word(be64toh(entry.gid.global.interface_id)).text);
    if (is_set)
        WRITE(port, word_of("gid_attrs/types/%d", index).text, "%s",
              entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1");
    if (is_set && entry.ndev_ifindex && if_indextoname(entry.ndev_ifindex, net_device))
        WRITE(port, word_of("gid_attrs/ndevs/%d", index).text, "%s", net_device);
}

static void write_port(const struct writer *port, uint8_t number)
{
    struct ibv_port_attr attr;
    __be16 pkey;

    if (verbsd_query_port(port->session, port->context, number, &attr, sizeof(attr)) < 0)
        return;
    WRITE(port, "state", "%d: %s", attr.state, port_state_name(attr.state));
    WRITE(port, "phys_state", "%u: %s", attr.phys_state, NAME_IN(physical_states, attr.phys_state));
    WRITE(port, "link_layer", "%s", port_link_name(&attr));
    WRITE(port, "lid", "0x%x", attr.lid);
    WRITE(port, "lid_mask_count", "%u", attr.lmc);
    WRITE(port, "sm_lid", "0x%x", attr.sm_lid);
    WRITE(port, "sm_sl", "%u", attr.sm_sl);
    WRITE(port, "cap_mask", "0x%08x", attr.port_cap_flags);
    write_rate(port, &attr);
    for (int i = 0; i < attr.gid_tbl_len; i++)
        write_gid(port, number, i);
    for (int i = 0; i < attr.pkey_tbl_len; i++)
        if (verbsd_query_pkey(port->session, port->context, number, i, &pkey) == 0)
            WRITE(port, word_of("pkeys/%d", i).text, "0x%04x", be16toh(pkey));
}

/* Scripts and rdma-core's tests find a RoCE card's interface there. */
static void write_net_device(const struct writer *writer)
{
    struct ibv_gid_entry entry;
    char name[IF_NAMESIZE];

    if (verbsd_query_gid(writer->session, writer->context, 1, 0, &entry, sizeof(entry)) == 0 &&
        entry.ndev_ifindex && if_indextoname(entry.ndev_ifindex, name))
        WRITE(writer, word_of("device/net/%s/ifindex", name).text, "%u", entry.ndev_ifindex);
}

static void write_device(const struct writer *writer, const struct verbsd_device *device,
                         const struct ibv_device_attr *attr)
{
    unsigned type = device->node_type;

    WRITE(writer, "node_type", "%u: %s", type, NAME_IN(node_types, type));
    WRITE(writer, "node_guid", "%s", guid_word(be64toh(attr->node_guid)).text);
    WRITE(writer, "sys_image_guid", "%s", guid_word(be64toh(attr->sys_image_guid)).text);
    WRITE(writer, "node_desc", "%s", device->name);
    WRITE(writer, "fw_ver", "%s", attr->fw_ver);
    WRITE(writer, "hw_rev", "%x", attr->hw_ver);
    WRITE(writer, "hca_type", "%s", device->driver);
    write_net_device(writer);
    for (unsigned number = 1; number <= attr->phys_port_cnt; number++) {
        char *folder = format_text("%s/ports/%u", writer->folder, number);
        struct writer port = *writer;

        port.folder = folder;
        write_port(&port, number);
        free(folder);
    }
}

/* Writes `folder` from the daemon's answers. Fails if the device cannot be opened or queried. */
static bool sysfs_write_device(struct file_tree *tree, const char *folder, struct verbsd *session,
                               const struct verbsd_device *device)
{
    struct writer writer = {.tree = tree, .session = session, .folder = folder};
    struct ibv_device_attr attr;
    bool answered;

    if (verbsd_open_device(session, device->name, &writer.context) < 0)
        return false;
    answered = verbsd_query_device(session, writer.context, &attr) == 0;
    if (answered)
        write_device(&writer, device, &attr);
    verbsd_destroy(session, writer.context.id, 0, NULL);
    return answered;
}

/* A character device that anyone may read and write, to no effect. */
#define NODE "/dev/null"

/* Returns the count. The caller frees *devices, whatever the result. */
static int list_devices(struct verbsd *session, struct verbsd_device **devices)
{
    for (int capacity = 8, count;; capacity = count) {
        *devices = allocated(reallocarray(*devices, capacity, sizeof(**devices)));
        count = verbsd_list_devices(session, *devices, capacity, sizeof(**devices));
        if (count <= capacity)
            return count;
    }
}

/* The kernel's own folder for the device, to free; or NULL, as in a container that hides it. */
static char *find_in_kernel(const struct verbsd_device *device)
{
    char *path = format_text(VIEW_DEVICES "/%s", device->name), *found = NULL;

    if (device->kernel_index >= 0 && sysfs_has_guid(path, device->guid))
        found = realpath(path, NULL);
    free(path);
    return found;
}

/* Management datagrams do not go through the daemon, so their nodes stay as they are. */
static void keep_management_nodes(struct file_tree *view)
{
    glob_t nodes;

    if (glob(VIEW_NODES "/{umad,issm}*", GLOB_BRACE, NULL, &nodes) != 0)
        return;
    for (size_t i = 0; i < nodes.gl_pathc; i++)
        file_tree_link(view, nodes.gl_pathv[i], nodes.gl_pathv[i]);
    globfree(&nodes);
}

/* Returns whether it is one that the kernel cannot answer for. */
static bool add_device(struct file_tree *view, struct verbsd *session,
                       const struct verbsd_device *device, unsigned number)
{
    char *in_kernel = find_in_kernel(device);
    char *folder = format_text(VIEW_DEVICES "/%s", device->name);
    char *node = format_text(VIEW_NODES "/" VIEW_NODE_PREFIX "%u", number);
    char *ibdev = format_text(VIEW_VERBS "/" VIEW_NODE_PREFIX "%u/ibdev", number);
    char *parent = format_text(VIEW_VERBS "/" VIEW_NODE_PREFIX "%u/device", number);
    bool is_written = !in_kernel && sysfs_write_device(view, folder, session, device);

    if (in_kernel || is_written) {
        file_tree_link(view, node, NODE);
        file_tree_write(view, ibdev, "%s", device->name);
    }
    if (in_kernel) {
        char *target = format_text("%s/device", in_kernel);

        file_tree_link(view, folder, in_kernel);
        file_tree_link(view, parent, target);
        free(target);
    }
    free(parent);
    free(ibdev);
    free(node);
    free(folder);
    free(in_kernel);
    return is_written;
}

bool run_view_write(struct verbsd *session, const char *folder)
{
    struct verbsd_device *devices = NULL;
    int count = list_devices(session, &devices);
    struct file_tree view = {.root = folder};
    bool any_written = false;
    /* The command may change its user. */
    mode_t mask = umask(022);

    file_tree_make_folder(&view, VIEW_DEVICES);
    file_tree_write(&view, VIEW_VERBS "/abi_version", "%d", IB_USER_VERBS_ABI_VERSION);
    file_tree_link(&view, VIEW_NODES "/rdma_cm", NODE);
    keep_management_nodes(&view);
    for (int i = 0; i < count; i++)
        if (devices[i].supported)
            any_written |= add_device(&view, session, &devices[i], view_device_number(devices, i));
    if (any_written)
        file_tree_write(&view, VIEW_NETLINK_MARK, "%s", "");
    umask(mask);
    free(devices);
    if (count < 0 || view.error)
        fail("warning: cannot show the devices in /sys and /dev: %s: %s", folder,
             count < 0 ? verbsd_last_error() : strerror(view.error));
    return count >= 0 && !view.error;
}
