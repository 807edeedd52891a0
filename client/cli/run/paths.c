/* Finding the daemon and the drop-in libraries, and having programs load those. */
#include "client/cli/run/parts.h"
#include "client/compat/view/view.h"
#include "util/macros.h"

#include <argz.h>
#include <errno.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEARCH_PATH "LD_LIBRARY_PATH"
#define PRELOAD "LD_PRELOAD"

/* The drop-ins are among them because a DT_RPATH is searched before LD_LIBRARY_PATH. */
static const char *const preloaded[] = {VIEW_LIBRARY, "libibverbs.so.1", "librdmacm.so.1"};

/* From verbsctl's own folder. The first folder of `libraries` has libibverbs. */
static const struct layout {
    const char *daemon, *libraries;
} layouts[] = {
    {"verbsd", INSTALLED_DROPIN_DIR},
    {"../../daemon/verbsd", BUILT_DROPIN_DIRS},
};

/* Folders, as argz(3) keeps them. */
struct folders {
    char *vector;
    size_t size;
};

/* The first folder if `folder` is NULL, and NULL after the last. */
static char *next_folder(struct folders folders, const char *folder)
{
    return argz_next(folders.vector, folders.size, folder);
}

static struct folders split_folders(const char *list)
{
    struct folders folders = {0};

    if (argz_create_sep(list, ':', &folders.vector, &folders.size) != 0)
        allocated(NULL);
    return folders;
}

static void add_folder(struct folders *folders, const char *folder)
{
    if (argz_add(&folders->vector, &folders->size, folder) != 0)
        allocated(NULL);
}

/* Takes over the folders' memory. NULL if there are none. */
static char *join_folders(struct folders folders)
{
    argz_stringify(folders.vector, folders.size, ':');
    return folders.vector;
}

/* The layout's library folders made absolute, or none if the drop-in is not there. */
static struct folders resolve_libraries(const char *home, const struct layout *layout)
{
    struct folders relative = split_folders(layout->libraries), found = {0};
    char *library = format_text("%s/%s/libibverbs.so.1", home, relative.vector);

    if (access(library, R_OK) == 0) {
        for (const char *folder = NULL; (folder = next_folder(relative, folder));) {
            char *path = format_text("%s/%s", home, folder), *resolved = realpath(path, NULL);

            if (resolved)
                add_folder(&found, resolved);
            free(resolved);
            free(path);
        }
    }
    free(library);
    free(relative.vector);
    return found;
}

static bool find_beside(const char *home, struct run_paths *paths)
{
    for (size_t i = 0; i < ARRAY_SIZE(layouts); i++) {
        struct folders found = resolve_libraries(home, &layouts[i]);
        bool usable = true;

        if (!found.vector)
            continue;
        /* The loader would split there, and silently use the system's library. */
        for (const char *folder = NULL; (folder = next_folder(found, folder));)
            if (usable && strpbrk(folder, ":;"))
                usable = !fail(SEARCH_PATH " cannot name %s, which has ':' or ';' in it", folder);
        paths->libraries = join_folders(found);
        paths->daemon = format_text("%s/%s", home, layouts[i].daemon);
        return usable;
    }
    fail("the drop-in library is missing: there is no %s/%s/libibverbs.so.1", home,
         INSTALLED_DROPIN_DIR);
    return false;
}

bool run_paths_find(struct run_paths *paths)
{
    char *self = realpath("/proc/self/exe", NULL);
    bool found = false;

    *paths = (struct run_paths){0};
    if (self)
        found = find_beside(dirname(self), paths);
    else
        fail("cannot tell where verbsctl is from /proc/self/exe: %s", strerror(errno));
    free(self);
    return found;
}

void run_paths_clear(struct run_paths *paths)
{
    free(paths->daemon);
    free(paths->libraries);
}

/* Either list may be NULL or empty. */
static void set_joined(const char *variable, const char *first, const char *second)
{
    char *all = format_text("%s%s%s", first ?: "", first && *first && second && *second ? ":" : "",
                            second ?: "");

    setenv(variable, all, true);
    free(all);
}

static char *list_preloads(const struct run_paths *paths)
{
    struct folders folders = split_folders(paths->libraries), files = {0};

    for (size_t i = 0; i < ARRAY_SIZE(preloaded); i++) {
        for (const char *folder = NULL; (folder = next_folder(folders, folder));) {
            char *path = format_text("%s/%s", folder, preloaded[i]);

            /* The loader would split at a space, so it has to search for such a library. */
            if (access(path, R_OK) == 0)
                add_folder(&files, strchr(path, ' ') ? preloaded[i] : path);
            free(path);
        }
    }
    free(folders.vector);
    return join_folders(files);
}

void run_paths_select_libraries(const struct run_paths *paths)
{
    char *preloads = list_preloads(paths);

    set_joined(SEARCH_PATH, paths->libraries, getenv(SEARCH_PATH));
    /* The user's come first: a sanitizer insists on that, and a tracer of verbs needs it. */
    set_joined(PRELOAD, getenv(PRELOAD), preloads);
    set_joined(VIEW_PRELOAD_VARIABLE, preloads, NULL);
    set_joined("ASAN_OPTIONS", VIEW_ASAN_OPTION, getenv("ASAN_OPTIONS"));
    free(preloads);
}

void run_paths_deselect_libraries(const struct run_paths *paths)
{
    struct folders all = split_folders(getenv(SEARCH_PATH) ?: ""), kept = {0};
    struct folders ours = split_folders(paths->libraries);
    char *list;

    for (const char *folder = NULL; (folder = next_folder(all, folder));) {
        bool is_ours = false;

        for (const char *own = NULL; (own = next_folder(ours, own));)
            is_ours = is_ours || strcmp(folder, own) == 0;
        if (!is_ours)
            add_folder(&kept, folder);
    }
    list = join_folders(kept);
    if (list)
        setenv(SEARCH_PATH, list, true);
    else
        unsetenv(SEARCH_PATH);
    unsetenv(PRELOAD);
    free(list);
    free(ours.vector);
    free(all.vector);
}
