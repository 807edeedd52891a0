/* A listening socket in the file system. */
#pragma once

#include "daemon/base/error.h"

#include <stdbool.h>
#include <sys/types.h>
#include <sys/un.h>

struct socket_file {
    int fd;
    char path[sizeof(((struct sockaddr_un *)0)->sun_path)]; /* empty if it is not ours to change */
    ino_t inode;
    mode_t mode;
};

/* Makes missing folders, which are never removed: a container may have one mounted. */
int socket_file_open(struct socket_file *file, const char *path, mode_t mode, struct error *error);
/* Whether its path still leads to it. */
bool socket_file_is_in_place(const struct socket_file *file);
int socket_file_set_mode(struct socket_file *file, mode_t mode, struct error *error);
void socket_file_close(const struct socket_file *file);
