#include "client/cli/file_tree.h"

#include "client/cli/run_paths.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void check(struct file_tree *tree, int result)
{
    if (result < 0 && !tree->error)
        tree->error = errno;
}

/* Gives the whole path, to free. A folder that cannot be made fails the call that follows. */
static char *make_parents(const struct file_tree *tree, const char *path)
{
    char *whole = run_format("%s%s", tree->root, path);

    for (char *slash = whole + strlen(tree->root); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(whole, 0755);
        *slash = '/';
    }
    return whole;
}

void file_tree_make_folder(struct file_tree *tree, const char *path)
{
    char *whole = make_parents(tree, path);

    check(tree, mkdir(whole, 0755));
    free(whole);
}

void file_tree_link(struct file_tree *tree, const char *path, const char *target)
{
    char *whole = make_parents(tree, path);

    check(tree, symlink(target, whole));
    free(whole);
}

void file_tree_write(struct file_tree *tree, const char *path, const char *format, ...)
{
    char *whole = make_parents(tree, path);
    int fd = open(whole, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0444);
    va_list values;

    check(tree, fd);
    if (fd >= 0) {
        va_start(values, format);
        check(tree, vdprintf(fd, format, values));
        va_end(values);
        check(tree, dprintf(fd, "\n"));
        close(fd);
    }
    free(whole);
}
