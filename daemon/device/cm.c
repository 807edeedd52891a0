#include "daemon/device/cm.h"

#include <unistd.h>

bool cm_address_is_local(const union cm_address *address)
{
    union cm_address probe = *address;
    bool is_local;
    int fd;

    if (cm_address_is_loopback(address))
        return true;
    if (address->any.sa_family == AF_INET
            ? ntohl(address->v4.sin_addr.s_addr) >= INADDR_UNSPEC_GROUP
            : IN6_IS_ADDR_MULTICAST(&address->v6.sin6_addr))
        return false;
    /* Listing the interfaces can wait for a kernel lock. This does not, and takes no port. */
    fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    setsockopt(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &(int){1}, sizeof(int));
    cm_address_set_port(&probe, 0);
    is_local = bind(fd, &probe.any, sizeof(probe)) == 0;
    close(fd);
    return is_local;
}

union cm_address cm_address_as_destination(const union cm_address *address)
{
    union cm_address destination = *address;

    if (cm_address_is_wildcard(address) && address->any.sa_family == AF_INET)
        destination.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    else if (cm_address_is_wildcard(address))
        destination.v6.sin6_addr = in6addr_loopback;
    return destination;
}

int cm_find_source(const union cm_address *destination, union cm_address *source)
{
    int fd = socket(destination->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0), result = 0;

    if (fd < 0)
        return -errno;
    if (bind(fd, &source->any, sizeof(*source)) < 0 ||
        connect(fd, &destination->any, sizeof(*destination)) < 0 ||
        getsockname(fd, &source->any, &(socklen_t){sizeof(*source)}) < 0)
        result = -errno;
    close(fd);
    return result;
}
