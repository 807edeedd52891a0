#include "daemon/device/soft/port.h"

#include <arpa/inet.h>
#include <endian.h>
#include <string.h>

#define GID_TABLE_LENGTH 8
#define DEFAULT_PKEY 0xffff
#define MAX_SERVICE_LEVEL 15

/* Values of the InfiniBand PortInfo attribute, for which libibverbs has no names. */
#define WIDTH_4X 2
#define SPEED_EDR 32
#define PHYSICAL_STATE_LINK_UP 5
#define ONE_VIRTUAL_LANE 1

/* Programs written for InfiniBand use index 0, and those written for RoCE mostly 1. */
static const uint64_t gid_prefixes[] = {
    UINT64_C(0xfe80000000000000),
    UINT64_C(0xfec0000000000000),
};

union ibv_gid soft_gid(unsigned index)
{
    return (union ibv_gid){.global = {.subnet_prefix = htobe64(gid_prefixes[index]),
                                      .interface_id = htobe64(SOFT_GUID)}};
}

static bool is_own_gid(const union ibv_gid *gid)
{
    for (unsigned index = 0; index < ARRAY_SIZE(gid_prefixes); index++) {
        if (be64toh(gid->global.subnet_prefix) == gid_prefixes[index])
            return be64toh(gid->global.interface_id) == SOFT_GUID;
    }
    return false;
}

int soft_check_port(const char *field, unsigned port, struct error *error)
{
    if (port != SOFT_PORT)
        return refuse(error, EINVAL, "%s is %u; soft0 has only port %d", field, port, SOFT_PORT);
    return 0;
}

int soft_check_pkey_index(const char *field, unsigned index, struct error *error)
{
    if (index >= SOFT_PKEY_TABLE_LENGTH)
        return refuse(error, EINVAL, "%s is %u; soft0 has only P_Key index 0", field, index);
    return 0;
}

int soft_check_route(const struct ibv_ah_attr *route, struct error *error)
{
    if (route->sl > MAX_SERVICE_LEVEL)
        return refuse(error, EINVAL, "the address has service level %u; the highest is %d",
                      route->sl, MAX_SERVICE_LEVEL);
    if (route->is_global && route->grh.sgid_index >= ARRAY_SIZE(gid_prefixes))
        return refuse(error, EINVAL, "the address has sgid_index %u; soft0 has GIDs at 0 and 1",
                      route->grh.sgid_index);
    return soft_check_port("the address's port_num", route->port_num, error);
}

bool soft_route_arrives(const struct ibv_ah_attr *route)
{
    if (!route->is_global)
        return route->dlid == SOFT_LID;
    /* Programs written for RoCE leave the LID 0. */
    return (route->dlid == SOFT_LID || route->dlid == 0) && is_own_gid(&route->grh.dgid);
}

void soft_explain_route(const struct ibv_ah_attr *route, struct error *why)
{
    char gid[INET6_ADDRSTRLEN];

    if (route->is_global && !is_own_gid(&route->grh.dgid))
        error_format(why, "no port has GID %s, and soft0 reaches only itself",
                     inet_ntop(AF_INET6, route->grh.dgid.raw, gid, sizeof(gid)));
    else
        error_format(why, "no port has LID %u; soft0 has LID %d", route->dlid, SOFT_LID);
}

int soft_query_port(struct device_context *context, uint8_t port, struct ibv_port_attr *attr,
                    struct error *error)
{
    *attr = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = GID_TABLE_LENGTH,
        .max_msg_sz = SOFT_MAX_MESSAGE,
        .pkey_tbl_len = SOFT_PKEY_TABLE_LENGTH,
        .lid = SOFT_LID,
        .sm_lid = SOFT_LID,
        .max_vl_num = ONE_VIRTUAL_LANE,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_EDR,
        .phys_state = PHYSICAL_STATE_LINK_UP,
        .link_layer = IBV_LINK_LAYER_INFINIBAND,
    };
    return soft_check_port("the port number", port, error);
}

int soft_query_gid(struct device_context *context, uint8_t port, uint32_t index,
                   struct ibv_gid_entry *entry, struct error *error)
{
    if (soft_check_port("the port number", port, error) < 0)
        return -EINVAL;
    if (index >= GID_TABLE_LENGTH)
        return refuse(error, EINVAL, "GID index %u is outside soft0's table of %d", index,
                      GID_TABLE_LENGTH);
    if (index >= ARRAY_SIZE(gid_prefixes))
        return refuse(error, ENODATA, "GID index %u is empty; soft0 has GIDs at 0 and 1", index);
    *entry = (struct ibv_gid_entry){
        .gid = soft_gid(index), .gid_index = index, .port_num = port, .gid_type = IBV_GID_TYPE_IB};
    return 0;
}

int soft_query_pkey(struct device_context *context, uint8_t port, uint32_t index, __be16 *pkey,
                    struct error *error)
{
    if (soft_check_port("the port number", port, error) < 0)
        return -EINVAL;
    *pkey = htobe16(DEFAULT_PKEY);
    return soft_check_pkey_index("the index", index, error);
}

int soft_create_ah(struct device_pd *pd, const struct ibv_ah_attr *attr, struct device_ah **ah,
                   struct error *error)
{
    if (soft_check_route(attr, error) < 0)
        return -EINVAL;

    struct soft_ah *created = soft_object_new(pd->context, SOFT_AH, sizeof(*created), error);

    if (!created)
        return -ENOMEM;
    *created = (struct soft_ah){.base.context = pd->context, .pd = pd, .route = *attr};
    *ah = &created->base;
    return 0;
}

int soft_destroy_ah(struct device_ah *ah, struct error *error)
{
    soft_object_free(ah->context, SOFT_AH, ah);
    return 0;
}
