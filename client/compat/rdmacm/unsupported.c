/* What is not offered: rsockets, joining multicast groups, and ECE. */
#include "client/compat/private.h"
#include "client/compat/rdmacm/newer.h"

#include <rdma/rsocket.h>
#include <sys/epoll.h>
#include <unistd.h>

static int refuse(const char *sentence)
{
    verbsd_compat_report(sentence);
    return as_minus_one(-EOPNOTSUPP);
}

/* With no rsockets, every descriptor is an ordinary one. */

int rpoll(struct pollfd *fds, nfds_t nfds, int timeout)
{
    return poll(fds, nfds, timeout);
}

int rselect(int nfds, fd_set *readfds, fd_set *writefds, fd_set *exceptfds, struct timeval *timeout)
{
    /* Unlike select(), it leaves the caller's timeout as it was. */
    struct timeval left = timeout ? *timeout : (struct timeval){0};

    return select(nfds, readfds, writefds, exceptfds, timeout ? &left : NULL);
}

int repoll_create(int flags)
{
    return epoll_create1(flags & EPOLL_CLOEXEC);
}

int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event)
{
    return epoll_ctl(epfd, op, fd, event);
}

int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout)
{
    return epoll_wait(epfd, events, maxevents, timeout);
}

/* It is how programs close what repoll_create() gave them. */
int rclose(int socket)
{
    return close(socket);
}

#define REFUSED(type, name, ...)                                                                   \
    type name(__VA_ARGS__)                                                                         \
    {                                                                                              \
        return refuse("the drop-in librdmacm does not offer rsockets");                            \
    }

REFUSED(int, rsocket, int domain, int type, int protocol)
REFUSED(int, rbind, int socket, const struct sockaddr *addr, socklen_t addrlen)
REFUSED(int, rlisten, int socket, int backlog)
REFUSED(int, raccept, int socket, struct sockaddr *addr, socklen_t *addrlen)
REFUSED(int, rconnect, int socket, const struct sockaddr *addr, socklen_t addrlen)
REFUSED(int, rshutdown, int socket, int how)
REFUSED(ssize_t, rrecv, int socket, void *buf, size_t len, int flags)
REFUSED(ssize_t, rrecvfrom, int socket, void *buf, size_t len, int flags, struct sockaddr *src_addr,
        socklen_t *addrlen)
REFUSED(ssize_t, rrecvmsg, int socket, struct msghdr *msg, int flags)
REFUSED(ssize_t, rsend, int socket, const void *buf, size_t len, int flags)
REFUSED(ssize_t, rsendto, int socket, const void *buf, size_t len, int flags,
        const struct sockaddr *dest_addr, socklen_t addrlen)
REFUSED(ssize_t, rsendmsg, int socket, const struct msghdr *msg, int flags)
REFUSED(ssize_t, rread, int socket, void *buf, size_t count)
REFUSED(ssize_t, rreadv, int socket, const struct iovec *iov, int iovcnt)
REFUSED(ssize_t, rwrite, int socket, const void *buf, size_t count)
REFUSED(ssize_t, rwritev, int socket, const struct iovec *iov, int iovcnt)
REFUSED(int, rgetpeername, int socket, struct sockaddr *addr, socklen_t *addrlen)
REFUSED(int, rgetsockname, int socket, struct sockaddr *addr, socklen_t *addrlen)
REFUSED(int, rsetsockopt, int socket, int level, int optname, const void *optval, socklen_t optlen)
REFUSED(int, rgetsockopt, int socket, int level, int optname, void *optval, socklen_t *optlen)
REFUSED(int, rfcntl, int socket, int cmd, ...)
REFUSED(off_t, riomap, int socket, void *buf, size_t len, int prot, int flags, off_t offset)
REFUSED(int, riounmap, int socket, void *buf, size_t len)
REFUSED(size_t, riowrite, int socket, const void *buf, size_t count, off_t offset, int flags)

int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *addr, void *context)
{
    return refuse("the drop-in librdmacm cannot join multicast groups");
}

int rdma_join_multicast_ex(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *mc_join_attr,
                           void *context)
{
    return rdma_join_multicast(id, mc_join_attr->addr, context);
}

int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *addr)
{
    return as_minus_one(-EADDRNOTAVAIL); /* as for any group that was not joined */
}

/* ECE is an offer that the peer may ignore. Here every peer seems to, as an older kernel does. */

int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
    return as_minus_one(id && !id->qp && ece && ece->vendor_id && !ece->comp_mask ? 0 : -EINVAL);
}

int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
    if (!id || id->qp || !ece)
        return as_minus_one(-EINVAL);
    *ece = (struct ibv_ece){0};
    return 0;
}

int rdma_reject_ece(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
    return rdma_reject(id, private_data, private_data_len);
}
