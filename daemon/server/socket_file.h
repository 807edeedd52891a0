/* A listening socket in the file system. */
#pragma once

#include "daemon/base/error.h"

#include <sys/types.h>
#include <sys/un.h>

struct socket_file {
    int fd;
    char path[sizeof(((struct sockaddr_un *)0)->sun_path)]; /* empty if it is not ours to change */
    ino_t inode;
};

/* Makes missing folders, which are never removed: a container may have one mounted. */
int socket_file_open(struct socket_file *file, const char *path, mode_t mode, struct error *error);
void socket_file_set_mode(const struct socket_file *file, mode_t mode);
void socket_file_close(const struct socket_file *file);
