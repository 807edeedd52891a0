#include "client/compat/view/redirect.h"

#include "client/compat/view/view.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A copy, since programs clear their environment, or write their title over it. */
static char saved_folder[PATH_MAX];

static const char *folder(void)
{
    return saved_folder[0] ? saved_folder : secure_getenv(VIEW_VARIABLE);
}

__attribute__((constructor)) static void save_folder(void)
{
    const char *value = secure_getenv(VIEW_VARIABLE);

    if (value && strlen(value) < sizeof(saved_folder))
        memcpy(saved_folder, value, strlen(value) + 1);
}

/* Whether `path` is `top` or lies below it. Repeated slashes count as one. */
static bool is_within(const char *path, const char *top)
{
    for (; *top; top++) {
        if (*path++ != *top)
            return false;
        while (*top == '/' && *path == '/')
            path++;
    }
    return *path == '\0' || *path == '/';
}

static bool join(const char *path, char *buffer)
{
    const char *start = folder();

    if (!start || !*start || strlen(start) + strlen(path) >= PATH_MAX)
        return false;
    stpcpy(stpcpy(buffer, start), path);
    return true;
}

/* System calls, here and below, because the C library's functions would come back to this file. */
static bool exists(const char *name, char *buffer)
{
    return join(name, buffer) && syscall(SYS_faccessat, AT_FDCWD, buffer, F_OK) == 0;
}

bool redirect_has(const char *name)
{
    char buffer[PATH_MAX];
    int error = errno;
    bool found = exists(name, buffer);

    errno = error;
    return found;
}

bool redirect_covers(const char *path)
{
    return path && (is_within(path, VIEW_DEVICES) || is_within(path, VIEW_VERBS) ||
                    is_within(path, VIEW_NODES));
}

/* Only root can make a node, so the view has links to nodes; lstat() must not see those. */
static void follow_link(char *buffer)
{
    char target[NAME_MAX];
    long length = syscall(SYS_readlinkat, AT_FDCWD, buffer, target, sizeof(target));

    if (length > 0 && length < (long)sizeof(target))
        *(char *)mempcpy(buffer, target, length) = '\0';
}

const char *redirect_into(const char *path, char *buffer)
{
    int error = errno;
    /* A process may outlive the run, and so the folder. */
    bool redirected = exists(VIEW_DEVICES, buffer) && join(path, buffer);

    if (redirected && is_within(path, VIEW_NODES))
        follow_link(buffer);
    errno = error;
    return redirected ? buffer : path;
}
