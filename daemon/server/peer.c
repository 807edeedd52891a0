#include "daemon/server/peer.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

int peer_identify(int fd, struct identity *who, pid_t *pid)
{
    struct ucred credentials;
    socklen_t size = sizeof(credentials);
    gid_t *groups;

    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size) < 0)
        return -errno;
    who->uid = credentials.uid;
    who->gid = credentials.gid;
    *pid = credentials.pid;

    size = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &size) == 0)
        return 0;
    if (errno != ERANGE)
        return -errno;
    who->groups = groups = malloc(size);
    if (!groups)
        return -ENOMEM;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, groups, &size) < 0)
        return -errno;
    who->group_count = size / sizeof(*groups);
    return 0;
}

/* 0 before Linux 5.14. */
static uint64_t network_cookie(int fd)
{
    uint64_t cookie = 0;

    getsockopt(fd, SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &(socklen_t){sizeof(cookie)});
    return cookie;
}

/* Works only for a process that the daemon may inspect: one of its own user, or any for root. */
static bool process_shares_network(int fd)
{
    struct ucred peer = {0};
    struct stat own, other;
    char path[32];

    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    snprintf(path, sizeof(path), "/proc/%d/ns/net", peer.pid);
    return stat("/proc/self/ns/net", &own) == 0 && stat(path, &other) == 0 &&
           own.st_dev == other.st_dev && own.st_ino == other.st_ino;
}

bool peer_shares_network(int fd)
{
    static uint64_t own;
    /* The kernel makes an accepted socket in the namespace of the one that connected. */
    uint64_t cookie = network_cookie(fd);

    if (!cookie)
        return process_shares_network(fd);
    if (!own) {
        int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

        if (probe < 0)
            return false;
        own = network_cookie(probe);
        close(probe);
    }
    return cookie == own;
}
