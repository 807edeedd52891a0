/* The C library's functions that look at a path. Those that change the file system are left. */
#include "client/compat/view/interpose.h"
#include "client/compat/view/view.h"

#include <alloca.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/types.h>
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

/* `path` may be NULL. */
static bool redirect_covers(const char *path)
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

/* Gives `buffer`, of PATH_MAX bytes, or else `path` if there is no view. Keeps errno. */
static const char *redirect_into(const char *path, char *buffer)
{
    int error = errno;
    /* A process may outlive the run, and so the folder. */
    bool redirected = exists(VIEW_DEVICES, buffer) && join(path, buffer);

    if (redirected && is_within(path, VIEW_NODES))
        follow_link(buffer);
    errno = error;
    return redirected ? buffer : path;
}

/* Lasts until the calling function returns. Other paths cost no stack, which may be small. */
#define REDIRECT(path) (redirect_covers(path) ? redirect_into(path, alloca(PATH_MAX)) : (path))

#define SPREAD(...) __VA_ARGS__

/* One of the `parameters` is `path`. */
#define FORWARD(type, name, parameters, arguments)                                                 \
    INTERPOSE(type, name, SPREAD parameters)                                                       \
    {                                                                                              \
        path = REDIRECT(path);                                                                     \
        return NEXT(name)(SPREAD arguments);                                                       \
    }
#define FORWARD_WITH_64(type, name, parameters, arguments)                                         \
    FORWARD(type, name, parameters, arguments)                                                     \
    FORWARD(type, name##64, parameters, arguments)

#define FORWARD_OPEN(name, parameters, arguments)                                                  \
    INTERPOSE(int, name, SPREAD parameters, int flags, ...)                                        \
    {                                                                                              \
        mode_t mode = 0;                                                                           \
        va_list rest;                                                                              \
                                                                                                   \
        va_start(rest, flags);                                                                     \
        if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE)                                 \
            mode = va_arg(rest, mode_t);                                                           \
        va_end(rest);                                                                              \
        path = REDIRECT(path);                                                                     \
        return NEXT(name)(SPREAD arguments, flags, mode);                                          \
    }

/* What programs built for glibc before 2.33 call. A 64-bit system has one version of the struct. */
#define OLD_STAT(old, name, parameters, arguments)                                                 \
    __attribute__((visibility("default"))) int view_##old(int version,                             \
                                                          SPREAD parameters) __asm__(#old);        \
    int view_##old(int version, SPREAD parameters)                                                 \
    {                                                                                              \
        return view_##name(SPREAD arguments);                                                      \
    }
#define FORWARD_STAT(old, name, parameters, arguments)                                             \
    FORWARD_WITH_64(int, name, parameters, arguments)                                              \
    OLD_STAT(old, name, parameters, arguments)                                                     \
    OLD_STAT(old##64, name##64, parameters, arguments)

/* clang-format off */
FORWARD_OPEN(open, (const char *path), (path))
FORWARD_OPEN(open64, (const char *path), (path))
FORWARD_OPEN(openat, (int at, const char *path), (at, path))
FORWARD_OPEN(openat64, (int at, const char *path), (at, path))
FORWARD_WITH_64(void *, fopen, (const char *path, const char *mode), (path, mode))
FORWARD_WITH_64(void *, freopen, (const char *path, const char *mode, void *stream),
                (path, mode, stream))

FORWARD_STAT(__xstat, stat, (const char *path, void *status), (path, status))
FORWARD_STAT(__lxstat, lstat, (const char *path, void *status), (path, status))
FORWARD_STAT(__fxstatat, fstatat, (int at, const char *path, void *status, int flags),
             (at, path, status, flags))
FORWARD(int, statx, (int at, const char *path, int flags, unsigned mask, void *status),
        (at, path, flags, mask, status))
FORWARD(int, access, (const char *path, int mode), (path, mode))
FORWARD(int, eaccess, (const char *path, int mode), (path, mode))
FORWARD(int, euidaccess, (const char *path, int mode), (path, mode))
FORWARD(int, faccessat, (int at, const char *path, int mode, int flags), (at, path, mode, flags))
FORWARD(ssize_t, getxattr, (const char *path, const char *name, void *value, size_t size),
        (path, name, value, size))
FORWARD(ssize_t, lgetxattr, (const char *path, const char *name, void *value, size_t size),
        (path, name, value, size))
FORWARD(ssize_t, listxattr, (const char *path, char *list, size_t size), (path, list, size))
FORWARD(ssize_t, llistxattr, (const char *path, char *list, size_t size), (path, list, size))

FORWARD(int, chdir, (const char *path), (path))
FORWARD(void *, opendir, (const char *path), (path))
FORWARD_WITH_64(int, scandir, (const char *path, void *list, void *filter, void *order),
                (path, list, filter, order))
FORWARD(ssize_t, readlink, (const char *path, char *text, size_t size), (path, text, size))
FORWARD(ssize_t, readlinkat, (int at, const char *path, char *text, size_t size),
        (at, path, text, size))
FORWARD(char *, realpath, (const char *path, char *text), (path, text))
FORWARD(char *, canonicalize_file_name, (const char *path), (path))

/* What _FORTIFY_SOURCE turns the above into. */
FORWARD(int, __open_2, (const char *path, int flags), (path, flags))
FORWARD(int, __open64_2, (const char *path, int flags), (path, flags))
FORWARD(int, __openat_2, (int at, const char *path, int flags), (at, path, flags))
FORWARD(int, __openat64_2, (int at, const char *path, int flags), (at, path, flags))
FORWARD(ssize_t, __readlink_chk, (const char *path, char *text, size_t size, size_t room),
        (path, text, size, room))
FORWARD(ssize_t, __readlinkat_chk, (int at, const char *path, char *text, size_t size, size_t room),
        (at, path, text, size, room))
FORWARD(char *, __realpath_chk, (const char *path, char *text, size_t room), (path, text, room))
/* clang-format on */

static void close_folder(void *folder)
{
    closedir(folder);
}

/* glob() does not call the exported functions unless it is handed them. */
static int glob_in_view(int (*next)(const char *, int, void *, glob_t *), const char *pattern,
                        int flags, void *on_error, glob_t *found)
{
    if (redirect_covers(pattern) && !(flags & GLOB_ALTDIRFUNC)) {
        flags |= GLOB_ALTDIRFUNC;
        found->gl_opendir = view_opendir;
        found->gl_readdir = (__typeof__(found->gl_readdir))readdir;
        found->gl_closedir = close_folder;
        found->gl_stat = (__typeof__(found->gl_stat))view_stat;
        found->gl_lstat = (__typeof__(found->gl_lstat))view_lstat;
    }
    return next(pattern, flags, on_error, found);
}

INTERPOSE(int, glob, const char *pattern, int flags, void *on_error, glob_t *found)
{
    return glob_in_view(NEXT(glob), pattern, flags, on_error, found);
}

INTERPOSE(int, glob64, const char *pattern, int flags, void *on_error, glob_t *found)
{
    return glob_in_view(NEXT(glob64), pattern, flags, on_error, found);
}
