#include "daemon/server/peer.h"

#include <stdlib.h>
#include <sys/socket.h>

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
