/* Each call by which the daemon takes memory, its own or the kernel's. */
#include "tests/faults/control.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <uv.h>

static bool runs_out(const char *site)
{
    if (!fault_strikes(FAULT_ALLOCATION, site))
        return false;
    errno = ENOMEM;
    return true;
}

#define HOOK(type, name, failure, parameters, arguments)                                           \
    DECLARE_HOOK(name);                                                                            \
    type hook_##name parameters                                                                    \
    {                                                                                              \
        return runs_out(#name) ? (failure) : real_##name arguments;                                \
    }

/* clang-format off */
HOOK(void *, malloc, NULL, (size_t size), (size))
HOOK(void *, calloc, NULL, (size_t count, size_t size), (count, size))
HOOK(void *, realloc, NULL, (void *old, size_t size), (old, size))
HOOK(void *, reallocarray, NULL, (void *old, size_t count, size_t size), (old, count, size))
HOOK(char *, strdup, NULL, (const char *text), (text))
HOOK(void *, tsearch, NULL, (const void *key, void **root, comparison_fn_t compare),
     (key, root, compare))
/* What mmap() is called with 64-bit offsets. */
HOOK(void *, mmap64, MAP_FAILED,
     (void *address, size_t length, int protection, int flags, int fd, off64_t offset),
     (address, length, protection, flags, fd, offset))
HOOK(int, uv_poll_init, UV_ENOMEM, (uv_loop_t *loop, uv_poll_t *handle, int fd), (loop, handle, fd))
/* clang-format on */

DECLARE_HOOK(epoll_ctl);
int hook_epoll_ctl(int epoll, int operation, int fd, struct epoll_event *event)
{
    if (operation == EPOLL_CTL_ADD && runs_out("epoll_ctl"))
        return -1;
    return real_epoll_ctl(epoll, operation, fd, event);
}
