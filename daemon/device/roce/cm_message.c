#include "daemon/device/roce/cm_message.h"

#include "daemon/device/cm.h"
#include "util/macros.h"

#include <string.h>

#define HEADER_BYTES 24
#define TRANSACTION_OFFSET 8
#define ATTRIBUTE_OFFSET 16
/* It comes before the private data of a request. */
#define IP_HEADER_BYTES 36
#define IPV4_PADDING 12

/* How a peer is to repeat its messages: 15 times, 1.07 s apart. */
#define RESPONSE_TIMEOUT 18
#define MAX_CM_RETRIES 15
#define PERMISSIVE_LID 0xffff
#define HOP_LIMIT 64

/* Base version 1, the class of communication management in version 2, and the method Send. */
static const uint8_t signature[] = {1, 7, 2, 3};

struct field {
    enum cm_message_type type;
    uint16_t first_bit, bits; /* from the top bit of the byte after the header */
    enum {
        IS_NUMBER,
        IS_BYTES,
        IS_CONSTANT, /* not read */
    } sort;
    uint16_t offset, size; /* in struct cm_message */
    uint16_t value;
    uint16_t reason; /* if not 0, only a REJ with it has the field */
};

#define MEMBER(name) offsetof(struct cm_message, name), sizeof(((struct cm_message *)0)->name)
#define NUMBER(type, byte, bit, bits, name)                                                        \
    {                                                                                              \
        type, 8 * (byte) + (bit), bits, IS_NUMBER, MEMBER(name)                                    \
    }
#define BYTES(type, byte, name)                                                                    \
    {                                                                                              \
        type, 8 * (byte), 0, IS_BYTES, MEMBER(name)                                                \
    }
#define CONSTANT(type, byte, bits, constant)                                                       \
    {                                                                                              \
        type, 8 * (byte), bits, IS_CONSTANT, .value = (constant)                                   \
    }
#define IDS(type) NUMBER(type, 0, 0, 32, local_id), NUMBER(type, 4, 0, 32, remote_id)

/* One end's responder resources are the other's initiator depth. */
static const struct field fields[] = {
    NUMBER(CM_REQ, 0, 0, 32, local_id),
    NUMBER(CM_REQ, 8, 0, 64, service_id),
    BYTES(CM_REQ, 16, guid),
    NUMBER(CM_REQ, 32, 0, 24, param.conn.qp_num),
    NUMBER(CM_REQ, 35, 0, 8, param.conn.initiator_depth),
    NUMBER(CM_REQ, 39, 0, 8, param.conn.responder_resources),
    CONSTANT(CM_REQ, 43, 5, RESPONSE_TIMEOUT),
    NUMBER(CM_REQ, 43, 5, 2, transport),
    NUMBER(CM_REQ, 43, 7, 1, param.conn.flow_control),
    NUMBER(CM_REQ, 44, 0, 24, psn),
    CONSTANT(CM_REQ, 47, 5, RESPONSE_TIMEOUT),
    NUMBER(CM_REQ, 47, 5, 3, param.conn.retry_count),
    CONSTANT(CM_REQ, 48, 16, CM_DEFAULT_PKEY),
    NUMBER(CM_REQ, 50, 0, 4, mtu),
    NUMBER(CM_REQ, 50, 5, 3, param.conn.rnr_retry_count),
    CONSTANT(CM_REQ, 51, 4, MAX_CM_RETRIES),
    NUMBER(CM_REQ, 51, 4, 1, param.conn.srq),
    CONSTANT(CM_REQ, 52, 16, PERMISSIVE_LID),
    CONSTANT(CM_REQ, 54, 16, PERMISSIVE_LID),
    BYTES(CM_REQ, 56, local_gid),
    BYTES(CM_REQ, 72, remote_gid),
    CONSTANT(CM_REQ, 91, 8, IBV_RATE_100_GBPS),
    NUMBER(CM_REQ, 92, 0, 8, traffic_class),
    CONSTANT(CM_REQ, 93, 8, HOP_LIMIT),
    NUMBER(CM_REQ, 95, 0, 5, ack_timeout),

    IDS(CM_MRA),
    NUMBER(CM_MRA, 8, 0, 2, about),
    NUMBER(CM_MRA, 9, 0, 5, service_timeout),

    IDS(CM_REJ),
    NUMBER(CM_REJ, 8, 0, 2, about),
    NUMBER(CM_REJ, 10, 0, 16, status),
    /* The length of the additional information, and itself. */
    {CM_REJ, 8 * 9, 7, IS_CONSTANT, .value = sizeof(__be64), .reason = CM_REJECTED_TIMEOUT},
    {CM_REJ, 8 * 12, 0, IS_BYTES, MEMBER(guid), .reason = CM_REJECTED_TIMEOUT},
    {CM_REJ, 8 * 9, 7, IS_CONSTANT, .value = 1, .reason = CM_REJECTED_MTU},
    {CM_REJ, 8 * 12, 4, IS_NUMBER, MEMBER(mtu), .reason = CM_REJECTED_MTU},

    IDS(CM_REP),
    NUMBER(CM_REP, 12, 0, 24, param.conn.qp_num),
    NUMBER(CM_REP, 20, 0, 24, psn),
    NUMBER(CM_REP, 24, 0, 8, param.conn.initiator_depth),
    NUMBER(CM_REP, 25, 0, 8, param.conn.responder_resources),
    NUMBER(CM_REP, 26, 7, 1, param.conn.flow_control),
    NUMBER(CM_REP, 27, 0, 3, param.conn.rnr_retry_count),
    NUMBER(CM_REP, 27, 3, 1, param.conn.srq),
    BYTES(CM_REP, 28, guid),

    IDS(CM_RTU),

    IDS(CM_DREQ),
    NUMBER(CM_DREQ, 8, 0, 24, param.conn.qp_num),

    IDS(CM_DREP),

    NUMBER(CM_SIDR_REQ, 0, 0, 32, local_id),
    CONSTANT(CM_SIDR_REQ, 4, 16, CM_DEFAULT_PKEY),
    NUMBER(CM_SIDR_REQ, 8, 0, 64, service_id),

    NUMBER(CM_SIDR_REP, 0, 0, 32, remote_id),
    NUMBER(CM_SIDR_REP, 4, 0, 8, status),
    NUMBER(CM_SIDR_REP, 8, 0, 24, param.conn.qp_num),
    NUMBER(CM_SIDR_REP, 12, 0, 64, service_id),
    NUMBER(CM_SIDR_REP, 20, 0, 32, param.qkey),
};

/* It ends the message. */
static size_t private_data_size(enum cm_message_type type)
{
    switch (type) {
    case CM_REQ:
        return cm_private_data_limit(RDMA_PS_TCP, CM_CONNECT);
    case CM_REP:
        return cm_private_data_limit(RDMA_PS_TCP, CM_ACCEPT);
    case CM_REJ:
        return cm_private_data_limit(RDMA_PS_TCP, CM_REJECT);
    case CM_SIDR_REQ:
        return cm_private_data_limit(RDMA_PS_UDP, CM_CONNECT);
    case CM_SIDR_REP:
        return cm_private_data_limit(RDMA_PS_UDP, CM_ACCEPT);
    default:
        return 0;
    }
}

static bool has_field(const struct cm_message *message, const struct field *field)
{
    return field->type == message->type && (!field->reason || field->reason == message->status);
}

/* Into bits that are 0. */
static void put_bits(uint8_t *bytes, unsigned first, unsigned count, uint64_t value)
{
    for (unsigned bit = first + count; bit-- > first; value >>= 1)
        bytes[bit / 8] |= (value & 1) << (7 - bit % 8);
}

static uint64_t get_bits(const uint8_t *bytes, unsigned first, unsigned count)
{
    uint64_t value = 0;

    for (unsigned bit = first; bit < first + count; bit++)
        value = value << 1 | (bytes[bit / 8] >> (7 - bit % 8) & 1);
    return value;
}

/* Where the low `size` bytes of `number` are. */
static void *low_bytes(uint64_t *number, size_t size)
{
    return (uint8_t *)number + (BYTE_ORDER == BIG_ENDIAN ? sizeof(*number) - size : 0);
}

union ibv_gid cm_gid_of(const union cm_address *address)
{
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};

    if (address->any.sa_family == AF_INET)
        memcpy(&gid.raw[IPV4_PADDING], &address->v4.sin_addr, sizeof(address->v4.sin_addr));
    else
        memcpy(&gid, &address->v6.sin6_addr, sizeof(gid));
    return gid;
}

union cm_address cm_address_of(const union ibv_gid *gid, sa_family_t family)
{
    union cm_address address = {.v6.sin6_family = family};

    if (family == AF_INET)
        memcpy(&address.v4.sin_addr, &gid->raw[IPV4_PADDING], sizeof(address.v4.sin_addr));
    else
        memcpy(&address.v6.sin6_addr, gid, sizeof(*gid));
    return address;
}

/* A version of 0, the IP version, the source port, and the two addresses. */
static void put_ip_header(const struct cm_message *message, uint8_t *bytes)
{
    union ibv_gid ends[] = {cm_gid_of(&message->source), cm_gid_of(&message->destination)};
    bool is_ipv4 = message->source.any.sa_family == AF_INET;

    for (size_t i = 0; is_ipv4 && i < ARRAY_SIZE(ends); i++)
        memset(&ends[i], 0, IPV4_PADDING);
    put_bits(bytes, 8, 4, is_ipv4 ? 4 : 6);
    put_bits(bytes, 16, 16, cm_address_port(&message->source));
    memcpy(bytes + 4, ends, sizeof(ends));
}

static void parse_ip_header(const uint8_t *bytes, struct cm_message *message)
{
    unsigned version = get_bits(bytes, 8, 4);
    union ibv_gid ends[2];

    if (bytes[0] != 0 || (version != 4 && version != 6))
        return;
    memcpy(ends, bytes + 4, sizeof(ends));
    message->source = cm_address_of(&ends[0], version == 4 ? AF_INET : AF_INET6);
    message->destination = cm_address_of(&ends[1], message->source.any.sa_family);
    cm_address_set_port(&message->source, get_bits(bytes, 16, 16));
    cm_address_set_port(&message->destination, (uint16_t)message->service_id);
}

void cm_put_message(const struct cm_message *message, uint8_t bytes[CM_MAD_BYTES])
{
    size_t private_size = private_data_size(message->type);
    uint8_t *body = bytes + HEADER_BYTES, *private_data = bytes + CM_MAD_BYTES - private_size;

    memset(bytes, 0, CM_MAD_BYTES);
    memcpy(bytes, signature, sizeof(signature));
    put_bits(bytes + TRANSACTION_OFFSET, 0, 64, message->transaction);
    put_bits(bytes + ATTRIBUTE_OFFSET, 0, 16, message->type);
    for (const struct field *field = fields; field < fields + ARRAY_SIZE(fields); field++) {
        const char *member = (const char *)message + field->offset;
        uint64_t value = field->value;

        if (!has_field(message, field))
            continue;
        memcpy(field->sort == IS_BYTES ? body + field->first_bit / 8
                                       : low_bytes(&value, field->size),
               member, field->size);
        put_bits(body, field->first_bit, field->bits, value);
    }
    if (cm_is_request(message))
        put_ip_header(message, private_data - IP_HEADER_BYTES);
    memcpy(private_data, message->param.private_data, private_size);
}

const char *cm_parse_message(const uint8_t *bytes, size_t size, struct cm_message *message)
{
    const uint8_t *body, *private_data;
    unsigned type;

    if (size != CM_MAD_BYTES)
        return "it is for QP 1, and has not the 256 bytes of a management datagram";
    type = get_bits(bytes + ATTRIBUTE_OFFSET, 0, 16);
    if (memcmp(bytes, signature, sizeof(signature)) != 0 || type < CM_REQ || type > CM_SIDR_REP)
        return "it is a management datagram of a kind that is not offered";
    *message = (struct cm_message){.type = type,
                                   .transaction = get_bits(bytes + TRANSACTION_OFFSET, 0, 64),
                                   .param.conn.private_data_len = private_data_size(type)};
    body = bytes + HEADER_BYTES;
    for (const struct field *field = fields; field < fields + ARRAY_SIZE(fields); field++) {
        uint64_t value;

        if (!has_field(message, field))
            continue;
        value = get_bits(body, field->first_bit, field->bits);
        memcpy((char *)message + field->offset,
               field->sort == IS_BYTES ? body + field->first_bit / 8
                                       : low_bytes(&value, field->size),
               field->size);
    }
    private_data = bytes + CM_MAD_BYTES - message->param.conn.private_data_len;
    if (cm_is_request(message))
        parse_ip_header(private_data - IP_HEADER_BYTES, message);
    memcpy(message->param.private_data, private_data, message->param.conn.private_data_len);
    return NULL;
}
