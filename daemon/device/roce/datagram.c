#include "daemon/device/roce/datagram.h"

#include "daemon/base/poller.h"
#include "daemon/device/roce/socket.h"
#include "daemon/device/software/multicast.h"

#include <netinet/ip.h>
#include <unistd.h>

/* Each takes a socket. */
#define MAX_ROCE_GROUPS 32

/*
 * A datagram's completion must tell the kind of its IP header, and ibv_wc has no field for that.
 * mlx5 cards put these in `sl`. Without them UCX looks for the wrong header, and drops the message.
 */
#define SL_IPV6 0x9
#define SL_IPV4 0xa

struct group {
    struct roce_device *device;
    union ibv_gid gid;
    int fd;
    struct poller *poller;
};

void roce_deliver_datagram(struct roce_device *device, struct soft_qp *qp,
                           const struct roce_envelope *envelope, const struct roce_packet *packet)
{
    struct device_send_wr header = {.opcode = packet->operation,
                                    .flags = packet->solicited ? IBV_SEND_SOLICITED : 0,
                                    .immediate = packet->immediate};
    uint8_t headers[ROCE_MAX_HEADER_BYTES];
    size_t size = roce_put_headers(packet, headers) + align_up(packet->length, 4) + ROCE_ICRC_BYTES;
    /* The place of the GRH holds the IP header, at its end. */
    struct {
        struct ibv_grh grh;
        uint8_t udp[8];
    } network = {0};
    struct soft_spans data;
    struct soft_result result;
    struct soft_segment segment = {.header = &header,
                                   .source_qp = packet->source_qp,
                                   .sl = roce_is_ipv4(&envelope->source) ? SL_IPV4 : SL_IPV6,
                                   .grh = &network.grh,
                                   .length = packet->length,
                                   .is_last = true,
                                   .data = &data,
                                   .result = &result};

    result.cost = 0;
    roce_put_envelope(envelope, size,
                      (uint8_t *)&network + (roce_is_ipv4(&envelope->source)
                                                 ? sizeof(network.grh) - sizeof(struct iphdr)
                                                 : 0));
    soft_spans_set(&data, packet->payload, packet->length);
    if (!soft_receive_datagram(qp, &segment, packet->qkey))
        roce_drop(device, LINK_DROPS, &envelope->source,
                  "no UD QP with that number and Q_Key has a receive for it");
}

static void deliver_to_members(struct roce_device *device, const struct roce_envelope *envelope,
                               struct roce_packet *packet)
{
    struct list *members = soft_group_members(&device->soft, &envelope->destination);

    if (packet->transport != ROCE_UD || packet->qp_num != SOFT_MULTICAST_QP_NUM) {
        roce_drop(device, LINK_DROPS, &envelope->source,
                  "it is for a group, and not a datagram to QP 0xffffff");
        return;
    }
    list_for_each (member, members, struct soft_attachment, group_link)
        roce_deliver_datagram(device, member->qp, envelope, packet);
}

static void on_readable(void *data, int events)
{
    struct group *group = data;

    roce_socket_receive(group->device, group->fd, &group->gid, deliver_to_members);
}

int roce_join_group(struct soft_device *soft, const union ibv_gid *gid, void **membership,
                    struct error *error)
{
    struct roce_device *device = container_of(soft, struct roce_device, soft);
    char text[INET6_ADDRSTRLEN];
    struct group *group;
    int fd;

    if (roce_is_ipv4(gid) ? !IN_MULTICAST((uint32_t)gid->raw[12] << 24) : gid->raw[0] != 0xff)
        return refuse(error, EINVAL, "%s is not a multicast address", roce_address_text(gid, text));
    if (roce_is_ipv4(gid) != roce_is_ipv4(&device->address))
        return refuse(error, EOPNOTSUPP, "%s has an %s address, and joins only such groups",
                      soft->base.name, roce_is_ipv4(gid) ? "IPv6" : "IPv4");
    if (device->group_count == MAX_ROCE_GROUPS)
        return refuse(error, ENOMEM, "%s is already in its maximum of %d groups", soft->base.name,
                      MAX_ROCE_GROUPS);
    fd = roce_socket_open(device, gid, error);
    if (fd < 0)
        return fd;
    group = malloc(sizeof(*group));
    if (group)
        *group = (struct group){device, *gid, fd, poller_new(fd, on_readable, group)};
    if (!group || !group->poller) {
        free(group);
        close(fd);
        return refuse_no_memory(error);
    }
    poller_wait_for(group->poller, UV_READABLE);
    device->group_count++;
    *membership = group;
    return 0;
}

void roce_leave_group(void *membership)
{
    struct group *group = membership;

    group->device->group_count--;
    poller_free(group->poller);
    close(group->fd);
    free(group);
}
