/* Address handles. */
#include "client/lib/verbs/verbs.h"
#include "proto/convert.h"

#include <netinet/ip.h>
#include <string.h>

static int create_ah(struct verbsd *connection, verbsd_pd pd, const struct ibv_ah_attr *attr,
                     verbsd_ah *ah, const struct submission *submission)
{
    Verbsd__AhAttr fields;
    Verbsd__Request *request = REQUEST_WITH(CREATE_AH, create_ah, .pd = pd.id, .attr = &fields);

    ah_attr_to_message(attr, &fields);
    return object_create_under(connection, KIND_AH, pd.id, request, ah, submission);
}

int verbsd_create_ah(struct verbsd *connection, verbsd_pd pd, const struct ibv_ah_attr *attr,
                     verbsd_ah *ah)
{
    return create_ah(connection, pd, attr, ah, NULL);
}

int verbsd_submit_create_ah(struct verbsd *connection, verbsd_pd pd, const struct ibv_ah_attr *attr,
                            verbsd_ah *ah, void *tag)
{
    return create_ah(connection, pd, attr, ah, &(struct submission){tag});
}

/* Where a datagram was sent to. */
struct arrival {
    union ibv_gid gid;
    bool is_roce_v2, is_ipv4, is_multicast;
};

static bool has_good_checksum(const struct iphdr *header)
{
    uint16_t words[sizeof(*header) / sizeof(uint16_t)];
    uint32_t sum = 0;

    memcpy(words, header, sizeof(words));
    for (size_t index = 0; index < ARRAY_SIZE(words); index++)
        sum += words[index];
    return sum % 0xffff == 0;
}

static union ibv_gid gid_from_ipv4(uint32_t address)
{
    union ibv_gid gid = {.raw = {[10] = 0xff, [11] = 0xff}};

    memcpy(&gid.raw[12], &address, sizeof(address));
    return gid;
}

/* RoCE v2 over IPv4 puts its header in the last 20 of the 40 bytes, and anything in the first. */
static int parse_header(const void *bytes, struct ibv_global_route *back, struct arrival *arrival)
{
    struct ibv_grh grh;
    struct iphdr ipv4;
    uint32_t first_word;

    memcpy(&grh, bytes, sizeof(grh));
    memcpy(&ipv4, (const char *)bytes + sizeof(grh) - sizeof(ipv4), sizeof(ipv4));
    first_word = be32toh(grh.version_tclass_flow);
    if (ipv4.version == 4 &&
        (first_word >> 28 != 6 || (ipv4.ihl == 5 && has_good_checksum(&ipv4)))) {
        *back =
            (struct ibv_global_route){.dgid = gid_from_ipv4(ipv4.saddr), .traffic_class = ipv4.tos};
        *arrival = (struct arrival){.gid = gid_from_ipv4(ipv4.daddr),
                                    .is_roce_v2 = true,
                                    .is_ipv4 = true,
                                    .is_multicast = IN_MULTICAST(be32toh(ipv4.daddr))};
    } else if (first_word >> 28 == 6) {
        *back = (struct ibv_global_route){.dgid = grh.sgid,
                                          .flow_label = first_word & 0xfffff,
                                          .traffic_class = (first_word >> 20) & 0xff};
        *arrival = (struct arrival){.gid = grh.dgid,
                                    .is_roce_v2 = grh.next_hdr == IPPROTO_UDP,
                                    .is_multicast = grh.dgid.raw[0] == 0xff};
    } else {
        return fail(EINVAL, "the 40 bytes hold neither a GRH nor an IPv4 header");
    }
    back->hop_limit = 0xff;
    return 0;
}

static int score_for_reply(const struct ibv_gid_entry *entry, const void *wanted)
{
    const struct arrival *arrival = wanted;
    bool suits = arrival->is_multicast
                     ? gid_is_ipv4(&entry->gid) == arrival->is_ipv4
                     : !memcmp(entry->gid.raw, arrival->gid.raw, sizeof(entry->gid));

    return suits && (entry->gid_type == IBV_GID_TYPE_ROCE_V2) == arrival->is_roce_v2
               ? GID_SCORE_BEST
               : 0;
}

int verbsd_ah_attr_from_wc(struct verbsd *connection, verbsd_context context, uint8_t port,
                           const struct ibv_wc *completion, const struct ibv_grh *grh,
                           struct ibv_ah_attr *attr)
{
    struct ibv_port_attr port_attr;
    struct ibv_gid_entry source;
    struct arrival arrival;
    int error = verbsd_query_port(connection, context, port, &port_attr, sizeof(port_attr));

    if (error)
        return error;
    *attr = (struct ibv_ah_attr){.dlid = completion->slid,
                                 .sl = completion->sl,
                                 .src_path_bits = completion->dlid_path_bits,
                                 .port_num = port};
    if (!(completion->wc_flags & IBV_WC_GRH))
        return 0;
    if (!grh)
        return fail(EINVAL, "the completion has IBV_WC_GRH, so its header is needed");
    error = parse_header(grh, &attr->grh, &arrival);
    if (error)
        return error;
    error = gid_search(connection, context, port, port_attr.gid_tbl_len, score_for_reply, &arrival,
                       &source);
    if (error == -ENODATA)
        return fail(EADDRNOTAVAIL, "port %u has no GID that the datagram was sent to", port);
    if (error)
        return error;
    attr->is_global = 1;
    attr->grh.sgid_index = source.gid_index;
    return 0;
}

int verbsd_create_ah_from_wc(struct verbsd *connection, verbsd_pd pd, uint8_t port,
                             const struct ibv_wc *completion, const struct ibv_grh *grh,
                             verbsd_ah *ah)
{
    struct ibv_ah_attr attr;
    verbsd_context context;

    return object_context(connection, pd.id, KIND_PD, &context) ?: verbsd_ah_attr_from_wc(connection, context, port, completion, grh, &attr) ?: verbsd_create_ah(connection, pd, &attr, ah);
}
