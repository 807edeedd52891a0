/* Holds a tenant to its GID indexes, P_Keys and traffic classes. Each gives -EACCES. */
#pragma once

#include "daemon/core/context.h"

int fabric_check_address(const struct client *client, const struct ibv_ah_attr *address,
                         struct error *error);
bool fabric_restricts_pkeys(const struct client *client);
int fabric_check_pkey(const struct client *client, __be16 pkey, uint16_t index,
                      struct error *error);
