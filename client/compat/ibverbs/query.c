/* Queries of devices, ports, GIDs and P_Keys. */
#include "client/compat/ibverbs/operations.h"
#include "client/compat/ibverbs/undeclared.h"

#include <string.h>

#undef ibv_query_port

#define NO_VENDOR 0xffffff /* what rxe shows */

/*
 * Programs take these ids as a promise that the vendor's own calls work, and perftest exits when
 * mlx5dv_query_device() fails. The part id stays, since perftest picks its inline size by that.
 */
static uint32_t shown_vendor(uint32_t vendor_id)
{
    switch (vendor_id) {
    case 0x02c9: /* Mellanox, by its OUI */
    case 0x15b3: /* and on PCI */
    case 0x1414: /* Microsoft */
    case 0x19e5: /* Huawei */
    case 0x1d0f: /* Amazon */
        return NO_VENDOR;
    default:
        return vendor_id;
    }
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t size)
{
    int result;

    if ((input && input->comp_mask) || size < sizeof(attr->orig_attr))
        return as_errno(-EINVAL);
    result = verbsd_query_device_ex(verbsd_of(context), context_of(context)->handle, attr, size);
    if (result >= 0)
        attr->orig_attr.vendor_id = shown_vendor(attr->orig_attr.vendor_id);
    return as_errno(result);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    struct ibv_device_attr_ex attr;
    int error = query_device_ex(context, NULL, &attr, sizeof(attr));

    if (!error)
        *device_attr = attr.orig_attr;
    return error;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t size)
{
    return as_errno(
        verbsd_query_port(verbsd_of(context), context_of(context)->handle, port, attr, size));
}

/* Callers of the export have the struct as it was before port_cap_flags2. */
int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                   struct _compat_ibv_port_attr *port_attr)
{
    return query_port(context, port_num, (struct ibv_port_attr *)port_attr,
                      offsetof(struct ibv_port_attr, port_cap_flags2));
}

static int query_gid(struct ibv_context *context, uint32_t port, uint32_t index,
                     struct ibv_gid_entry *entry, size_t size)
{
    if (port > UINT8_MAX)
        return -EINVAL;
    return verbsd_query_gid(verbsd_of(context), context_of(context)->handle, port, index, entry,
                            size);
}

/* The older queries give zeroes for an empty entry. */
static int query_gid_or_zero(struct ibv_context *context, uint8_t port, uint32_t index,
                             struct ibv_gid_entry *entry)
{
    int result = query_gid(context, port, index, entry, sizeof(*entry));

    if (result != -ENODATA)
        return as_minus_one(result);
    memset(entry, 0, sizeof(*entry));
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port_num, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry = {0};

    if (query_gid_or_zero(context, port_num, index, &entry) < 0)
        return -1;
    *gid = entry.gid;
    return 0;
}

int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index,
                       enum sysfs_gid_type *type)
{
    struct ibv_gid_entry entry = {0};

    if (query_gid_or_zero(context, port, index, &entry) < 0)
        return -1;
    *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? SYSFS_GID_TYPE_ROCE_V2
                                                   : SYSFS_GID_TYPE_IB_OR_ROCE_V1;
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port_num, uint32_t gid_index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    return as_errno(flags ? -EINVAL : query_gid(context, port_num, gid_index, entry, entry_size));
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t max_entries, uint32_t flags, size_t entry_size)
{
    size_t count = 0;

    if (flags || max_entries == 0 || entry_size < sizeof(*entries))
        return -as_errno(-EINVAL);
    for (unsigned port = 1; port <= context_of(context)->limits.phys_port_cnt; port++) {
        struct ibv_port_attr attr = {0};
        int error = query_port(context, port, &attr, sizeof(attr));

        if (error)
            return -error;
        for (int index = 0; index < attr.gid_tbl_len; index++) {
            struct ibv_gid_entry entry;
            char *slot = (char *)entries + count * entry_size;
            int result = query_gid(context, port, index, &entry, sizeof(entry));

            if (result == -ENODATA)
                continue;
            if (result < 0 || count == max_entries)
                return -as_errno(result < 0 ? result : -EINVAL);
            memset(slot, 0, entry_size);
            memcpy(slot, &entry, sizeof(entry));
            count++;
        }
    }
    return (ssize_t)count;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    return as_minus_one(
        verbsd_query_pkey(verbsd_of(context), context_of(context)->handle, port_num, index, pkey));
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port_num, __be16 pkey)
{
    struct ibv_port_attr attr = {0};

    if (query_port(context, port_num, &attr, sizeof(attr)) != 0)
        return -1;
    for (int index = 0; index < attr.pkey_tbl_len; index++) {
        __be16 found;

        if (ibv_query_pkey(context, port_num, index, &found) == 0 && found == pkey)
            return index;
    }
    return as_minus_one(-ENOENT);
}

void query_install(struct verbs_context *context)
{
    context->query_device_ex = query_device_ex;
    context->query_port = query_port;
    context->context.ops._compat_query_device = ibv_query_device;
    context->context.ops._compat_query_port = ibv_query_port;
}
