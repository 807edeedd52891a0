#include "daemon/server/socket_file.h"

#include "daemon/base/interrupt.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static int new_socket(void)
{
    return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* What cannot be made shows as an error from bind(). */
static void make_folders(char *path)
{
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0755) == 0)
            chmod(path, 0755); /* whatever the umask */
        *slash = '/';
    }
}

static int remove_if_stale(const struct sockaddr_un *address, struct error *error)
{
    const char *path = address->sun_path;
    struct stat status;
    int probe, cause;

    if (lstat(path, &status) < 0)
        return 0;
    if (!S_ISSOCK(status.st_mode))
        return refuse(error, EEXIST, "%s exists and is not a socket", path);
    probe = new_socket();
    if (probe < 0)
        return refuse(error, errno, "cannot make a socket: %m");
    cause = connect(probe, (const struct sockaddr *)address, sizeof(*address)) < 0 ? errno : 0;
    close(probe);
    if (cause == 0 || cause == EAGAIN)
        return refuse(error, EADDRINUSE, "another daemon is already listening on %s", path);
    errno = cause;
    if (cause != ECONNREFUSED || unlink(path) < 0)
        return refuse(error, errno, "cannot replace the socket %s: %m", path);
    return 0;
}

bool socket_file_is_in_place(const struct socket_file *file)
{
    struct stat status;

    return file->path[0] && lstat(file->path, &status) == 0 && status.st_ino == file->inode;
}

int socket_file_open(struct socket_file *file, const char *path, mode_t mode, struct error *error)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct stat status;
    mode_t old_mask;
    int result;

    if (strlen(path) >= sizeof(address.sun_path))
        return refuse(error, ENAMETOOLONG, "a socket's path has at most %zu bytes: %s",
                      sizeof(address.sun_path) - 1, path);
    snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
    make_folders(address.sun_path);
    result = remove_if_stale(&address, error);
    if (result < 0)
        return result;

    *file = (struct socket_file){.fd = new_socket(), .mode = mode};
    if (file->fd < 0)
        return refuse(error, errno, "cannot make a socket: %m");
    /* Not chmod(): a tenant can write to its folder, and could swap in a link meanwhile. */
    old_mask = umask(~mode & 0777);
    result = bind(file->fd, (const struct sockaddr *)&address, sizeof(address));
    umask(old_mask);
    if (result == 0 && lstat(path, &status) == 0) {
        memcpy(file->path, address.sun_path, sizeof(file->path));
        file->inode = status.st_ino;
        if (listen(file->fd, SOMAXCONN) == 0)
            return 0;
    }
    result = refuse(error, errno, "cannot listen on %s: %m", path);
    socket_file_close(file);
    return result;
}

int socket_file_set_mode(struct socket_file *file, mode_t mode, struct error *error)
{
    if (mode == file->mode || !socket_file_is_in_place(file))
        return 0;
    if (fchmodat(AT_FDCWD, file->path, mode, AT_SYMLINK_NOFOLLOW) < 0)
        return refuse(error, errno, "cannot change the mode of %s: %m", file->path);
    file->mode = mode;
    return 0;
}

void socket_file_close(const struct socket_file *file)
{
    if (socket_file_is_in_place(file))
        unlink(file->path);
    close_without_lingering(file->fd);
}
