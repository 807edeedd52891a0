#include "daemon/verbs/fabric.h"

#include "daemon/core/settings.h"

#include <endian.h>

int fabric_check_address(const struct client *client, const struct ibv_ah_attr *address,
                         struct error *error)
{
    const struct identity *who = &client->identity;

    if (!address->is_global)
        return 0;
    if (!config_allows(settings(), who, FABRIC_GID_INDEX, address->grh.sgid_index))
        return refuse(error, EACCES, "GID index %u is not among the gid_indexes of tenant %s",
                      address->grh.sgid_index, who->tenant);
    if (!config_allows(settings(), who, FABRIC_TRAFFIC_CLASS, address->grh.traffic_class))
        return refuse(error, EACCES,
                      "traffic class %u is not among the traffic_classes of tenant %s",
                      address->grh.traffic_class, who->tenant);
    return 0;
}

bool fabric_restricts_pkeys(const struct client *client)
{
    return config_restricts(settings(), &client->identity, FABRIC_PKEY);
}

int fabric_check_pkey(const struct client *client, __be16 pkey, uint16_t index, struct error *error)
{
    const struct identity *who = &client->identity;

    if (config_allows(settings(), who, FABRIC_PKEY, be16toh(pkey)))
        return 0;
    return refuse(error, EACCES, "P_Key %#x, at index %u, is not among the pkeys of tenant %s",
                  be16toh(pkey), index, who->tenant);
}
