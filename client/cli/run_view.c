#include "client/cli/run_view.h"

#include "client/cli/command.h"
#include "client/cli/run_paths.h"
#include "client/cli/run_sysfs.h"
#include "client/compat/view/view.h"

#include <errno.h>
#include <glob.h>
#include <rdma/ib_user_verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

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
    char *path = run_format(VIEW_DEVICES "/%s", device->name), *found = NULL;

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
    char *folder = run_format(VIEW_DEVICES "/%s", device->name);
    char *node = run_format(VIEW_NODES "/" VIEW_NODE_PREFIX "%u", number);
    char *ibdev = run_format(VIEW_VERBS "/" VIEW_NODE_PREFIX "%u/ibdev", number);
    char *parent = run_format(VIEW_VERBS "/" VIEW_NODE_PREFIX "%u/device", number);
    bool is_written = !in_kernel && sysfs_write_device(view, folder, session, device);

    if (in_kernel || is_written) {
        file_tree_link(view, node, NODE);
        file_tree_write(view, ibdev, "%s", device->name);
    }
    if (in_kernel) {
        char *target = run_format("%s/device", in_kernel);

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
