/* The one port: its addresses, the routes that lead to it, and address handles. */
#pragma once

#include "daemon/device/soft/context.h"

#define SOFT_GUID UINT64_C(0x02736f6674300001) /* locally administered; spells "soft0" */
#define SOFT_PORT 1
#define SOFT_LID 1
#define SOFT_PKEY_TABLE_LENGTH 1

struct soft_ah {
    struct device_ah base;
    struct device_pd *pd;
    struct ibv_ah_attr route;
};

int soft_query_port(struct device_context *context, uint8_t port, struct ibv_port_attr *attr,
                    struct error *error);
int soft_query_gid(struct device_context *context, uint8_t port, uint32_t index,
                   struct ibv_gid_entry *entry, struct error *error);
int soft_query_pkey(struct device_context *context, uint8_t port, uint32_t index, __be16 *pkey,
                    struct error *error);
int soft_create_ah(struct device_pd *pd, const struct ibv_ah_attr *attr, struct device_ah **ah,
                   struct error *error);
int soft_destroy_ah(struct device_ah *ah, struct error *error);

/* `field` names the value in the refusal. */
int soft_check_port(const char *field, unsigned port, struct error *error);
int soft_check_pkey_index(const char *field, unsigned index, struct error *error);
/* Checks the local end of a route. As on any fabric, its destination need not exist. */
int soft_check_route(const struct ibv_ah_attr *route, struct error *error);

bool soft_route_arrives(const struct ibv_ah_attr *route);
/* Says what is wrong with a route that does not arrive. */
void soft_explain_route(const struct ibv_ah_attr *route, struct error *why);

/* The GID at an index that soft_check_route() accepts. */
union ibv_gid soft_gid(unsigned index);
