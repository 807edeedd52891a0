/* Holds a tenant to its GID indexes, P_Keys and traffic classes. Each gives -EACCES. */
#pragma once

#include "daemon/core/context.h"

int fabric_check_address(const struct client *client, const struct ibv_ah_attr *address,
                         struct error *error);
int fabric_check_pkey(const struct context *context, uint8_t port, uint16_t index,
                      struct error *error);
