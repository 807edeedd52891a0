/* The wire format of the connection manager: chapter 12 and annex A11 of the specification. */
#pragma once

#include "proto/cm.h"

#define CM_MAD_BYTES 256

/* Attribute ids. */
enum cm_message_type {
    CM_REQ = 0x10,
    CM_MRA,
    CM_REJ,
    CM_REP,
    CM_RTU,
    CM_DREQ,
    CM_DREP,
    CM_SIDR_REQ,
    CM_SIDR_REP,
};

/* What a REJ or an MRA is about. */
enum {
    CM_ABOUT_REQ,
    CM_ABOUT_REP,
    CM_ABOUT_OTHER,
};

/* Reasons of a REJ, beside those of device/cm.h. */
enum {
    CM_REJECTED_TIMEOUT = 4,
    CM_REJECTED_TRANSPORT = 9,
    CM_REJECTED_STALE = 10,
    CM_REJECTED_GID = 12,
    CM_REJECTED_MTU = 26,
};

/* Each type has only some of the fields. "Local" is the sender. Times are 4.096 us << value. */
struct cm_message {
    enum cm_message_type type;
    uint64_t transaction;
    uint32_t local_id, remote_id; /* the request id of SIDR is the asking end's */
    uint64_t service_id;
    __be64 guid; /* in a REJ, only with CM_REJECTED_TIMEOUT */
    /* As in Linux, the first PSN that the sender expects to receive. */
    uint32_t psn;
    uint16_t status; /* of a SIDR_REP, or the reason of a REJ */
    uint8_t about, service_timeout;
    uint8_t mtu; /* in a REJ, only with CM_REJECTED_MTU: the largest that would do */
    uint8_t transport, traffic_class, ack_timeout;
    union ibv_gid local_gid, remote_gid;
    /* Of a request. The port of `destination` is also in `service_id`. */
    union cm_address source, destination;
    /* As the receiver's program sees it. In a DREQ, `qp_num` is the receiver's own. */
    struct cm_param param;
};

static inline bool cm_is_request(const struct cm_message *message)
{
    return message->type == CM_REQ || message->type == CM_SIDR_REQ;
}

static inline uint64_t cm_service_id(enum rdma_port_space space, uint16_t port)
{
    return (uint64_t)space << 16 | port;
}

/* IPv4 is mapped into IPv6. */
union ibv_gid cm_gid_of(const union cm_address *address);
union cm_address cm_address_of(const union ibv_gid *gid, sa_family_t family);

void cm_put_message(const struct cm_message *message, uint8_t bytes[CM_MAD_BYTES]);
/* Gives why it is no message, or NULL. A request with no IP header has addresses of AF_UNSPEC. */
const char *cm_parse_message(const uint8_t *bytes, size_t size, struct cm_message *message);
