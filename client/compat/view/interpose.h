/*
 * Standing in for functions of the C library. Such a function may be called in a signal handler,
 * after vfork(), or by an allocator that is starting up, so it must neither allocate nor lock.
 */
#pragma once

#include <dlfcn.h>
#include <stdbool.h>

/*
 * Begins the definition of the exported function `name`, in which NEXT(name) is the one it hides.
 * It has another name in C, where headers rename and inline these. The look-up takes a lock and
 * clears dlerror(), so it is done at load, unless an earlier constructor needs it first.
 */
#define INTERPOSE(type, name, ...)                                                                 \
    __attribute__((visibility("default"))) type view_##name(__VA_ARGS__) __asm__(#name);           \
    static __typeof__(view_##name) *next_##name(void)                                              \
    {                                                                                              \
        static void *_Atomic next;                                                                 \
                                                                                                   \
        if (!next)                                                                                 \
            next = dlsym(RTLD_NEXT, #name);                                                        \
        return (__typeof__(view_##name) *)next;                                                    \
    }                                                                                              \
    __attribute__((constructor)) static void find_##name(void)                                     \
    {                                                                                              \
        next_##name();                                                                             \
    }                                                                                              \
    type view_##name(__VA_ARGS__)

#define NEXT(name) next_##name()

/* Whether the view has the file `name`, which starts with a slash. */
bool redirect_has(const char *name);
