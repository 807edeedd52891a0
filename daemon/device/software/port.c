#include "daemon/device/software/port.h"

#include "daemon/device/software/link.h"
#include <assert.h>

#include <endian.h>

#define GID_TABLE_LENGTH 8
#define DEFAULT_PKEY 0xffff
#define MAX_SERVICE_LEVEL 15

/* Values of the InfiniBand PortInfo attribute, for which libibverbs has no names. */
#define WIDTH_4X 2
#define SPEED_EDR 32
#define PHYSICAL_STATE_LINK_UP 5
#define ONE_VIRTUAL_LANE 1

static_assert(128 << IBV_MTU_4096 == SOFT_MTU_BYTES, "the port has that MTU");

struct ibv_port_attr soft_port_defaults(void)
{
    return (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = GID_TABLE_LENGTH,
        .max_msg_sz = SOFT_MAX_MESSAGE,
        .pkey_tbl_len = SOFT_PKEY_TABLE_LENGTH,
        .max_vl_num = ONE_VIRTUAL_LANE,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_EDR,
        .phys_state = PHYSICAL_STATE_LINK_UP,
    };
}

int soft_check_port(const struct soft_device *device, const char *field, unsigned port,
                    struct error *error)
{
    if (port != SOFT_PORT)
        return refuse(error, EINVAL, "%s is %u; %s has only port %d", field, port,
                      device->base.name, SOFT_PORT);
    return 0;
}

int soft_check_pkey_index(const struct soft_device *device, const char *field, unsigned index,
                          struct error *error)
{
    if (index >= SOFT_PKEY_TABLE_LENGTH)
        return refuse(error, EINVAL, "%s is %u; %s has only P_Key index 0", field, index,
                      device->base.name);
    return 0;
}

int soft_check_route(const struct soft_device *device, const struct ibv_ah_attr *route,
                     struct error *error)
{
    if (route->sl > MAX_SERVICE_LEVEL)
        return refuse(error, EINVAL, "the address has service level %u; the highest is %d",
                      route->sl, MAX_SERVICE_LEVEL);
    if (route->is_global && route->grh.sgid_index >= SOFT_GID_COUNT)
        return refuse(error, EINVAL, "the address has sgid_index %u; %s has GIDs at 0 and 1",
                      route->grh.sgid_index, device->base.name);
    if (device->link->check_route && device->link->check_route(device, route, error) < 0)
        return -EINVAL;
    return soft_check_port(device, "the address's port_num", route->port_num, error);
}

int soft_query_port(struct device_context *context, uint8_t port, struct ibv_port_attr *attr,
                    struct error *error)
{
    *attr = soft_device_of(context)->port;
    return soft_check_port(soft_device_of(context), "the port number", port, error);
}

int soft_query_gid(struct device_context *context, uint8_t port, uint32_t index,
                   struct ibv_gid_entry *entry, struct error *error)
{
    const struct soft_device *device = soft_device_of(context);

    if (soft_check_port(device, "the port number", port, error) < 0)
        return -EINVAL;
    if (index >= GID_TABLE_LENGTH)
        return refuse(error, EINVAL, "GID index %u is outside %s's table of %d", index,
                      device->base.name, GID_TABLE_LENGTH);
    if (index >= SOFT_GID_COUNT)
        return refuse(error, ENODATA, "GID index %u is empty; %s has GIDs at 0 and 1", index,
                      device->base.name);
    *entry = device->gids[index];
    entry->gid_index = index;
    entry->port_num = port;
    return 0;
}

int soft_query_pkey(struct device_context *context, uint8_t port, uint32_t index, __be16 *pkey,
                    struct error *error)
{
    if (soft_check_port(soft_device_of(context), "the port number", port, error) < 0)
        return -EINVAL;
    *pkey = htobe16(DEFAULT_PKEY);
    return soft_check_pkey_index(soft_device_of(context), "the index", index, error);
}

int soft_create_ah(struct device_pd *pd, const struct ibv_ah_attr *attr, struct device_ah **ah,
                   struct error *error)
{
    if (soft_check_route(soft_device_of(pd->context), attr, error) < 0)
        return -EINVAL;

    struct soft_ah *created = soft_object_new(pd->context, KIND_AH, sizeof(*created), error);

    if (!created)
        return -ENOMEM;
    *created = (struct soft_ah){.base.context = pd->context, .pd = pd, .route = *attr};
    *ah = &created->base;
    return 0;
}

int soft_destroy_ah(struct device_ah *ah, struct error *error)
{
    soft_object_free(ah->context, KIND_AH, ah);
    return 0;
}
