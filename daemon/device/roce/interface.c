#include "daemon/device/roce/interface.h"

#include "daemon/device/roce/packet.h"
#include "util/macros.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

static const union ibv_gid ipv4_prefix = {.raw = {[10] = 0xff, 0xff}};

static bool to_gid(const struct sockaddr *address, union ibv_gid *gid)
{
    *gid = ipv4_prefix;
    if (address && address->sa_family == AF_INET)
        memcpy(&gid->raw[12], &((const struct sockaddr_in *)address)->sin_addr, 4);
    else if (address && address->sa_family == AF_INET6)
        memcpy(gid, &((const struct sockaddr_in6 *)address)->sin6_addr, sizeof(*gid));
    else
        return false;
    return true;
}

static bool parse(const char *text, union ibv_gid *gid)
{
    *gid = ipv4_prefix;
    return inet_pton(AF_INET, text, &gid->raw[12]) == 1 || inet_pton(AF_INET6, text, gid) == 1;
}

/* How well an interface's address suits; 0 if not at all. */
static int rank(const struct ifaddrs *entry, const union ibv_gid *own, const char *name,
                const union ibv_gid *wanted)
{
    if (!wanted) {
        if (strcmp(entry->ifa_name, name) != 0)
            return 0;
        return roce_is_ipv4(own) ? 3 : 2 - IN6_IS_ADDR_LINKLOCAL((const struct in6_addr *)own);
    }
    /* The loopback interface has all of 127.0.0.0/8. */
    if ((entry->ifa_flags & IFF_LOOPBACK) && roce_is_ipv4(wanted) &&
        wanted->raw[12] == IN_LOOPBACKNET)
        return 1;
    return memcmp(own, wanted, sizeof(*own)) == 0;
}

static int read_mtu(const char *name, struct roce_interface *interface, struct error *error)
{
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), room;
    struct ifreq request = {0};

    snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
    if (fd < 0 || ioctl(fd, SIOCGIFMTU, &request) < 0)
        request.ifr_mtu = 0;
    if (fd >= 0)
        close(fd);
    room = request.ifr_mtu - ROCE_MAX_ENVELOPE_BYTES - ROCE_MAX_HEADER_BYTES - ROCE_ICRC_BYTES;
    interface->mtu = IBV_MTU_4096;
    while (interface->mtu >= IBV_MTU_256 && 128 << interface->mtu > room)
        interface->mtu--;
    if (interface->mtu < IBV_MTU_256)
        return refuse(error, EINVAL, "interface %s has an MTU of %d, too little for RoCE", name,
                      request.ifr_mtu);
    return 0;
}

int roce_find_interface(const char *text, struct roce_interface *interface, struct error *error)
{
    union ibv_gid wanted, own;
    bool is_address = parse(text, &wanted);
    char name[IF_NAMESIZE] = "";
    struct ifaddrs *entries;
    int best = 0;

    if (getifaddrs(&entries) < 0)
        return refuse(error, errno, "the host's addresses cannot be listed: %m");
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        int suits = to_gid(entry->ifa_addr, &own)
                        ? rank(entry, &own, text, is_address ? &wanted : NULL)
                        : 0;

        if (suits <= best)
            continue;
        best = suits;
        interface->address = is_address ? wanted : own;
        snprintf(name, sizeof(name), "%s", entry->ifa_name);
    }
    freeifaddrs(entries);
    if (!best)
        return refuse(error, EADDRNOTAVAIL,
                      is_address ? "%s is not an address of this host"
                                 : "'%s' is neither an IP address nor an interface that has one",
                      text);
    interface->index = if_nametoindex(name);
    /* The first byte says that it is locally administered. */
    interface->guid =
        (interface->address.global.subnet_prefix ^ interface->address.global.interface_id) &
        ~htobe64(UINT64_C(0xff) << 56);
    interface->guid |= htobe64(UINT64_C(0x02) << 56);
    return read_mtu(name, interface, error);
}
