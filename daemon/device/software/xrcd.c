/* XRC domains. One is shared by all who open the same file, and lives until the last closes it. */
#include "daemon/device/software/context.h"

#include <fcntl.h>
#include <search.h>
#include <stdlib.h>

struct soft_domain {
    dev_t file_device;
    ino_t file_inode;
    bool shared;
    unsigned open_count;
};

static int compare_files(const void *left, const void *right)
{
    const struct soft_domain *a = left, *b = right;

    if (a->file_device != b->file_device)
        return a->file_device < b->file_device ? -1 : 1;
    return (a->file_inode > b->file_inode) - (a->file_inode < b->file_inode);
}

static int find_or_add_domain(struct soft_device *device, const struct device_xrcd_attr *attr,
                              struct soft_domain **domain, struct error *error)
{
    struct soft_domain wanted = {
        .file_device = attr->file_device, .file_inode = attr->file_inode, .shared = attr->fd >= 0};

    if (wanted.shared) {
        struct soft_domain **found = tfind(&wanted, &device->domains, compare_files);

        if (found && (attr->oflags & O_EXCL))
            return refuse(error, EINVAL, "the file already has an XRC domain, and O_EXCL is set");
        if (found) {
            *domain = *found;
            return 0;
        }
        if (!(attr->oflags & O_CREAT))
            return refuse(error, EAGAIN, "the file has no XRC domain, and O_CREAT is not set");
    }

    struct soft_domain *added = malloc(sizeof(*added));

    if (!added)
        return refuse_no_memory(error);
    *added = wanted;
    if (wanted.shared && !tsearch(added, &device->domains, compare_files)) {
        free(added);
        return refuse_no_memory(error);
    }
    *domain = added;
    return 0;
}

int soft_open_xrcd(struct device_context *context, const struct device_xrcd_attr *attr,
                   struct device_xrcd **xrcd, struct error *error)
{
    struct soft_xrcd *opened = soft_object_new(context, KIND_XRCD, sizeof(*opened), error);

    if (!opened)
        return -ENOMEM;

    int result = find_or_add_domain(soft_device_of(context), attr, &opened->domain, error);

    if (result < 0) {
        soft_object_free(context, KIND_XRCD, opened);
        return result;
    }
    opened->domain->open_count++;
    opened->base.context = context;
    *xrcd = &opened->base;
    return 0;
}

int soft_close_xrcd(struct device_xrcd *xrcd, struct error *error)
{
    struct soft_domain *domain = container_of(xrcd, struct soft_xrcd, base)->domain;

    if (--domain->open_count == 0) {
        if (domain->shared)
            tdelete(domain, &soft_device_of(xrcd->context)->domains, compare_files);
        free(domain);
    }
    soft_object_free(xrcd->context, KIND_XRCD, xrcd);
    return 0;
}
