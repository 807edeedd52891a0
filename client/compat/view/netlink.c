/*
 * RDMA netlink, which rdma(8) asks. The program gets a socket of the family that is kept for user
 * space, on which every call works but a send to the kernel. That one is answered here.
 */
#include "client/compat/view/interpose.h"
#include "client/compat/view/nldev.h"
#include "client/compat/view/redirect.h"
#include "client/compat/view/view.h"

#include <sys/socket.h>

struct asker {
    int fd;
    struct sockaddr_nl address;
};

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

static void deliver(struct nlmsghdr *message, void *context)
{
    const struct asker *asker = context;

    message->nlmsg_pid = asker->address.nl_pid;
    sendto(asker->fd, message, message->nlmsg_len, MSG_DONTWAIT,
           (const struct sockaddr *)&asker->address, sizeof(asker->address));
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
        nldev_answer(request, deliver, &asker);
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
