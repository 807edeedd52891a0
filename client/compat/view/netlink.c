/*
 * RDMA netlink, which rdma(8) asks. The program gets a socket of the family that is kept for user
 * space, on which every call works but a send to the kernel. That one is answered here, from
 * the view's files.
 */
#include "client/compat/view/interpose.h"
#include "client/compat/view/view.h"
#include "util/macros.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <rdma/rdma_netlink.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define ATTR(name) RDMA_NLDEV_ATTR_##name
#define COMMAND(name) RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_##name)
/* Stands for a device or port that the request does not name. */
#define ANY UINT32_MAX
#define TEXT_SIZE 80

struct asker {
    int fd;
    struct sockaddr_nl address;
};

struct answer {
    const struct nlmsghdr *request;
    bool is_dump;
    const struct asker *asker;
    uint32_t number;
    char name[TEXT_SIZE];
    /* The message being made. No attribute is longer than TEXT_SIZE, and none has 20 of them. */
    struct nlmsghdr header;
    char payload[20 * (NLA_HDRLEN + TEXT_SIZE)];
};

/* The first line of a file, or "". */
__attribute__((format(printf, 2, 3))) static const char *read_text(char *text, const char *format,
                                                                   ...)
{
    char path[PATH_MAX];
    ssize_t length = 0;
    va_list values;
    int fd;

    va_start(values, format);
    vsnprintf(path, sizeof(path), format, values);
    va_end(values);
    fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        length = read(fd, text, TEXT_SIZE - 1);
        close(fd);
    }
    text[MAX(length, 0)] = '\0';
    text[strcspn(text, "\n")] = '\0';
    return text;
}

#define DEVICE_FILE(file) read_text((char[TEXT_SIZE]){0}, VIEW_DEVICES "/%s/" file, answer->name)
#define PORT_FILE(file)                                                                            \
    read_text((char[TEXT_SIZE]){0}, VIEW_DEVICES "/%s/ports/%u/" file, answer->name, port)

static uint64_t number_of(const char *text)
{
    return strtoull(text, NULL, 0);
}

/* Of a GUID, or the first half of a GID. */
static uint64_t four_groups_of(const char *text)
{
    uint64_t value = 0;

    for (int i = 0; i < 4; i++) {
        char *end;

        value = value << 16 | strtoul(text, &end, 16);
        text = end + (*end == ':');
    }
    return value;
}

static void begin(struct answer *answer, uint16_t type)
{
    answer->header = (struct nlmsghdr){.nlmsg_len = NLMSG_HDRLEN,
                                       .nlmsg_type = type,
                                       .nlmsg_flags = answer->is_dump ? NLM_F_MULTI : 0,
                                       .nlmsg_seq = answer->request->nlmsg_seq};
    memset(answer->payload, 0, sizeof(answer->payload));
}

static void deliver(struct answer *answer)
{
    const struct asker *asker = answer->asker;

    answer->header.nlmsg_pid = asker->address.nl_pid;
    sendto(asker->fd, &answer->header, answer->header.nlmsg_len, MSG_DONTWAIT,
           (const struct sockaddr *)&asker->address, sizeof(asker->address));
}

static void append(struct answer *answer, const void *bytes, size_t size)
{
    memcpy(answer->payload + answer->header.nlmsg_len - NLMSG_HDRLEN, bytes, size);
    answer->header.nlmsg_len += NLA_ALIGN(size);
}

static void put(struct answer *answer, uint16_t type, const void *value, size_t size)
{
    append(answer, &(struct nlattr){NLA_HDRLEN + size, type}, NLA_HDRLEN);
    append(answer, value, size);
}

#define PUT(type, name, value) put(answer, ATTR(name), &(type){value}, sizeof(type))

static void put_text(struct answer *answer, uint16_t type, const char *text)
{
    if (*text)
        put(answer, type, text, strlen(text) + 1);
}

static void begin_about_device(struct answer *answer, uint32_t port)
{
    begin(answer, answer->request->nlmsg_type);
    PUT(uint32_t, DEV_INDEX, answer->number);
    put_text(answer, ATTR(DEV_NAME), answer->name);
    PUT(uint32_t, PORT_INDEX, port);
}

static void tell_device(struct answer *answer, uint32_t port_count)
{
    begin_about_device(answer, port_count);
    PUT(uint8_t, DEV_NODE_TYPE, number_of(DEVICE_FILE("node_type")));
    put_text(answer, ATTR(FW_VERSION), DEVICE_FILE("fw_ver"));
    PUT(uint64_t, NODE_GUID, four_groups_of(DEVICE_FILE("node_guid")));
    PUT(uint64_t, SYS_IMAGE_GUID, four_groups_of(DEVICE_FILE("sys_image_guid")));
    deliver(answer);
}

static void put_net_device(struct answer *answer, const char *name)
{
    put_text(answer, ATTR(NDEV_NAME), name);
    if (*name)
        PUT(uint32_t, NDEV_INDEX, if_nametoindex(name));
}

static void tell_port(struct answer *answer, uint32_t port)
{
    begin_about_device(answer, port);
    if (strcmp(PORT_FILE("link_layer"), "InfiniBand") == 0) {
        PUT(uint64_t, CAP_FLAGS, number_of(PORT_FILE("cap_mask")));
        PUT(uint64_t, SUBNET_PREFIX, four_groups_of(PORT_FILE("gids/0")));
        PUT(uint32_t, LID, number_of(PORT_FILE("lid")));
        PUT(uint32_t, SM_LID, number_of(PORT_FILE("sm_lid")));
        PUT(uint8_t, LMC, number_of(PORT_FILE("lid_mask_count")));
    }
    PUT(uint8_t, PORT_STATE, number_of(PORT_FILE("state")));
    PUT(uint8_t, PORT_PHYS_STATE, number_of(PORT_FILE("phys_state")));
    put_net_device(answer, PORT_FILE("gid_attrs/ndevs/0"));
    deliver(answer);
}

/* Returns 0 or a negative errno, as do the functions below. */
static int answer_for_device(struct answer *answer, uint32_t number, uint32_t wanted_port)
{
    uint32_t count = 0;

    answer->number = number;
    if (!*read_text(answer->name, VIEW_VERBS "/" VIEW_NODE_PREFIX "%u/ibdev", number))
        return -EINVAL;
    for (uint32_t port = 1; *PORT_FILE("state"); port++)
        count = port;

    if (answer->request->nlmsg_type == COMMAND(GET))
        tell_device(answer, count);
    else if (answer->is_dump)
        for (uint32_t port = 1; port <= count; port++)
            tell_port(answer, port);
    else if (wanted_port >= 1 && wanted_port <= count)
        tell_port(answer, wanted_port);
    else
        return -EINVAL;
    return 0;
}

static int answer_for_all(struct answer *answer)
{
    const size_t skipped = strlen(VIEW_NODE_PREFIX);
    struct dirent **entries;
    int count = scandir(VIEW_VERBS, &entries, NULL, versionsort);

    if (count < 0)
        return -errno;
    for (int i = 0; i < count; i++) {
        if (strncmp(entries[i]->d_name, VIEW_NODE_PREFIX, skipped) == 0)
            answer_for_device(answer, number_of(entries[i]->d_name + skipped), ANY);
        free(entries[i]);
    }
    free(entries);
    return 0;
}

static uint32_t requested(const struct nlmsghdr *request, uint16_t type)
{
    struct {
        struct nlattr header;
        uint32_t value;
    } attribute;

    for (size_t offset = NLMSG_HDRLEN; offset + sizeof(attribute) <= request->nlmsg_len;
         offset += NLA_ALIGN(MAX(attribute.header.nla_len, NLA_HDRLEN))) {
        memcpy(&attribute, (const char *)request + offset, sizeof(attribute));
        if (attribute.header.nla_type == type)
            return attribute.value;
    }
    return ANY;
}

/* `request` has as many bytes as it says. */
static void answer_request(const struct nlmsghdr *request, const struct asker *asker)
{
    struct answer answer = {
        .request = request, .is_dump = request->nlmsg_flags & NLM_F_DUMP, .asker = asker};
    int error = -EOPNOTSUPP;

    if (request->nlmsg_type == COMMAND(GET) && answer.is_dump)
        error = answer_for_all(&answer);
    else if (request->nlmsg_type == COMMAND(GET) || request->nlmsg_type == COMMAND(PORT_GET))
        error = answer_for_device(&answer, requested(request, ATTR(DEV_INDEX)),
                                  requested(request, ATTR(PORT_INDEX)));

    if (!error && answer.is_dump) {
        begin(&answer, NLMSG_DONE);
        append(&answer, &error, sizeof(error));
    } else if (error || (request->nlmsg_flags & NLM_F_ACK)) {
        begin(&answer, NLMSG_ERROR);
        answer.header.nlmsg_flags = NLM_F_CAPPED;
        append(&answer, &(struct nlmsgerr){error, *request}, sizeof(struct nlmsgerr));
    } else {
        return;
    }
    deliver(&answer);
}

INTERPOSE(int, socket, int domain, int type, int protocol)
{
    if (domain == AF_NETLINK && protocol == NETLINK_RDMA && redirect_has(VIEW_NETLINK_MARK))
        protocol = NETLINK_USERSOCK;
    return NEXT(socket)(domain, type, protocol);
}

/* Costs other families no system call. */
static bool is_for_view(int fd, const struct sockaddr_nl *to, socklen_t to_size)
{
    socklen_t size = sizeof(int);
    int protocol, domain;

    return to && to_size >= sizeof(*to) && to->nl_family == AF_NETLINK && !to->nl_pid &&
           !to->nl_groups && getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0 &&
           getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 && domain == AF_NETLINK &&
           protocol == NETLINK_USERSOCK;
}

static ssize_t answer_requests(int fd, const struct nlmsghdr *request, size_t size)
{
    struct asker asker = {.fd = fd, .address.nl_family = AF_NETLINK};
    socklen_t address_size = sizeof(asker.address);

    /* As a send would, give it an address if it has none. */
    (void)!bind(fd, (struct sockaddr *)&asker.address, address_size);
    if (getsockname(fd, (struct sockaddr *)&asker.address, &address_size) < 0)
        return -1;
    for (ssize_t left = (ssize_t)size; NLMSG_OK(request, left); request = NLMSG_NEXT(request, left))
        answer_request(request, &asker);
    return (ssize_t)size;
}

INTERPOSE(ssize_t, sendto, int fd, const void *bytes, size_t size, int flags, const void *to,
          socklen_t to_size)
{
    if (is_for_view(fd, to, to_size))
        return answer_requests(fd, bytes, size);
    return NEXT(sendto)(fd, bytes, size, flags, to, to_size);
}

INTERPOSE(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags)
{
    if (message && message->msg_iovlen == 1 &&
        is_for_view(fd, message->msg_name, message->msg_namelen))
        return answer_requests(fd, message->msg_iov->iov_base, message->msg_iov->iov_len);
    return NEXT(sendmsg)(fd, message, flags);
}
