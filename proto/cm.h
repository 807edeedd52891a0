/* Addresses, routes and parameters of the connection manager, and their messages. */
#pragma once

#include "proto/verbsd.pb-c.h"

#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>

#define CM_MAX_PRIVATE_DATA 196
#define CM_ADDRESS_TEXT_SIZE (INET6_ADDRSTRLEN + sizeof("[]:65535"))

/* AF_UNSPEC while it is not known. */
union cm_address {
    struct sockaddr_in6 v6; /* first, so that an initialiser zeroes it all */
    struct sockaddr_in v4;
    struct sockaddr any;
};

struct cm_route {
    union cm_address source, destination;
    char device[IBV_SYSFS_NAME_MAX];
    struct ibv_sa_path_rec path; /* only `sgid`, `dgid` and `pkey`, unless `has_path` */
    uint8_t port_num;
    bool has_path;
};

struct cm_param {
    struct rdma_conn_param conn; /* its `private_data` is not used */
    struct ibv_ah_attr ah_attr;
    uint32_t qkey;
    uint8_t private_data[CM_MAX_PRIVATE_DATA];
};

/* The three messages that carry private data. */
enum cm_step {
    CM_CONNECT,
    CM_ACCEPT,
    CM_REJECT,
};

/* What fits in the InfiniBand message behind each step. */
size_t cm_private_data_limit(enum rdma_port_space space, enum cm_step step);
const char *cm_event_name(int type);

/* False, and AF_UNSPEC, for any family but IPv4 and IPv6. */
bool cm_address_from_socket(const struct sockaddr *from, union cm_address *address);
uint16_t cm_address_port(const union cm_address *address);
void cm_address_set_port(union cm_address *address, uint16_t port);
bool cm_address_is_wildcard(const union cm_address *address);
bool cm_address_is_loopback(const union cm_address *address);
/* Ports aside. */
bool cm_address_equals(const union cm_address *a, const union cm_address *b);
/* "192.0.2.1:7471" or "[::1]:7471". Returns `text`. */
const char *cm_address_format(const union cm_address *address, char text[CM_ADDRESS_TEXT_SIZE]);

/* The conversions follow the rules of convert.h. */

struct cm_route_message {
    Verbsd__CmRoute route;
    Verbsd__CmAddress source, destination;
    Verbsd__CmPath path;
};

struct cm_param_message {
    Verbsd__CmParam param;
    Verbsd__AhAttr ah_attr;
};

/* Returns `message`, or NULL for AF_UNSPEC. */
Verbsd__CmAddress *cm_address_to_message(const union cm_address *address,
                                         Verbsd__CmAddress *message);
const char *cm_address_from_message(const Verbsd__CmAddress *message, union cm_address *address);
void cm_route_to_message(const struct cm_route *route, struct cm_route_message *message);
void cm_route_from_message(const Verbsd__CmRoute *message, struct cm_route *route);
/* Leaves out the fields of the UDP space. */
void cm_conn_to_message(const struct rdma_conn_param *conn, Verbsd__CmParam *message);
void cm_param_to_message(const struct cm_param *param, struct cm_param_message *message);
const char *cm_param_from_message(const Verbsd__CmParam *message, struct cm_param *param);
