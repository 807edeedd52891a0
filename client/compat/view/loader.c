/* Keeps the preloaded libraries in force, in this process and in the programs that it starts. */
#include "client/compat/view/interpose.h"
#include "client/compat/view/view.h"

#include <alloca.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#define PRELOAD "LD_PRELOAD="
#define OWN_PRELOAD VIEW_PRELOAD_VARIABLE "="

/* For a program that is given ASAN_OPTIONS anew. Those serve one that has this function itself. */
__attribute__((visibility("default"))) const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return VIEW_ASAN_OPTION;
}

/*
 * A loaded library satisfies a request for its soname before any DT_RPATH is searched. Asking from
 * here, where DT_RUNPATH rules those out, makes it answer to its unversioned name as well.
 */
__attribute__((constructor)) static void claim_unversioned_names(void)
{
    dlopen("libibverbs.so", RTLD_LAZY | RTLD_NOLOAD);
    dlopen("librdmacm.so", RTLD_LAZY | RTLD_NOLOAD);
    dlerror();
}

/* An environment whose LD_PRELOAD has been given other libraries in place of verbsctl's. */
struct replaced {
    char *const *entries;
    size_t count;
    const char *preload, *own; /* the whole entry, and what it lacks */
};

/* An LD_PRELOAD that is empty or gone is taken as a wish to have none. */
static bool is_replaced(char *const *entries, struct replaced *found)
{
    *found = (struct replaced){.entries = entries};
    for (; entries && entries[found->count]; found->count++) {
        const char *entry = entries[found->count];

        if (strncmp(entry, PRELOAD, strlen(PRELOAD)) == 0)
            found->preload = entry;
        else if (strncmp(entry, OWN_PRELOAD, strlen(OWN_PRELOAD)) == 0)
            found->own = entry + strlen(OWN_PRELOAD);
    }
    return found->own && found->preload && found->preload[strlen(PRELOAD)] &&
           !strstr(found->preload, VIEW_LIBRARY);
}

static size_t restored_size(const struct replaced *found)
{
    return (found->count + 1) * sizeof(char *) + strlen(found->preload) + strlen(found->own) + 2;
}

static char *const *restore(const struct replaced *found, char **entries)
{
    char *preload = (char *)&entries[found->count + 1];

    stpcpy(stpcpy(stpcpy(preload, found->preload), ":"), found->own);
    for (size_t i = 0; i <= found->count; i++)
        entries[i] = found->entries[i] == found->preload ? preload : found->entries[i];
    return entries;
}

/* Lasts until the calling function returns. */
#define RESTORED(entries)                                                                          \
    ({                                                                                             \
        struct replaced found;                                                                     \
                                                                                                   \
        is_replaced(entries, &found) ? restore(&found, alloca(restored_size(&found))) : (entries); \
    })

INTERPOSE(int, execve, const char *path, char *const *words, char *const *entries)
{
    return NEXT(execve)(path, words, RESTORED(entries));
}

INTERPOSE(int, execvpe, const char *file, char *const *words, char *const *entries)
{
    return NEXT(execvpe)(file, words, RESTORED(entries));
}

INTERPOSE(int, execv, const char *path, char *const *words)
{
    char *const *entries = RESTORED(environ);

    return entries == environ ? NEXT(execv)(path, words) : NEXT(execve)(path, words, entries);
}

INTERPOSE(int, execvp, const char *file, char *const *words)
{
    char *const *entries = RESTORED(environ);

    return entries == environ ? NEXT(execvp)(file, words) : NEXT(execvpe)(file, words, entries);
}

INTERPOSE(int, posix_spawn, pid_t *pid, const char *path, const void *actions, const void *attr,
          char *const *words, char *const *entries)
{
    return NEXT(posix_spawn)(pid, path, actions, attr, words, RESTORED(entries));
}

INTERPOSE(int, posix_spawnp, pid_t *pid, const char *file, const void *actions, const void *attr,
          char *const *words, char *const *entries)
{
    return NEXT(posix_spawnp)(pid, file, actions, attr, words, RESTORED(entries));
}
