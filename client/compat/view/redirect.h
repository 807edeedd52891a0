/* Which paths lie in the view, and where they really are. */
#pragma once

#include <alloca.h>
#include <limits.h>
#include <stdbool.h>

/* Whether the view has the file `name`, which starts with a slash. */
bool redirect_has(const char *name);
/* `path` may be NULL. */
bool redirect_covers(const char *path);
/* Gives `buffer`, of PATH_MAX bytes, or else `path` if there is no view. Keeps errno. */
const char *redirect_into(const char *path, char *buffer);

/* Lasts until the calling function returns. Other paths cost no stack, which may be small. */
#define REDIRECT(path) (redirect_covers(path) ? redirect_into(path, alloca(PATH_MAX)) : (path))
