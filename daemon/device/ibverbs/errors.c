/* The one place that knows how libibverbs reports failure. */
#include "daemon/device/ibverbs/backend.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

/* The kernel's own code for EOPNOTSUPP, which some drivers let out. */
#define KERNEL_ENOTSUPP 524

int ibverbs_errno_of(int returned)
{
    int code = returned;

    if (returned == -1) /* providers that refuse an argument often leave errno alone */
        code = errno > 0 ? errno : EINVAL;
    else if (returned < 0)
        code = -returned;

    if (code == KERNEL_ENOTSUPP || code == EPROTONOSUPPORT)
        code = EOPNOTSUPP;
    return -code;
}

static const char *cause_of(int code)
{
    switch (code) {
    case EOPNOTSUPP:
    case ENOSYS:
        return "the device does not support it";
    case EINVAL:
        return "the device refuses these values";
    case ENOMEM:
        return "the device or the host is out of resources for it";
    case EAGAIN:
        return "the limit of the daemon's rdma cgroup is reached";
    case EBUSY:
        return "it is still in use";
    case EIO:
    case ENODEV:
        return "the device was removed or has failed";
    case EACCES:
    case EPERM:
        return "the daemon is not permitted to";
    case ETIMEDOUT:
    case ENETUNREACH:
    case EHOSTUNREACH:
        return "the destination GID cannot be reached from the source GID";
    case ENODATA:
        return "that entry of the GID table is empty";
    default:
        return strerror(code);
    }
}

int ibverbs_explain(const struct device *device, int code, struct error *error, const char *action,
                    ...)
{
    char text[ERROR_TEXT_SIZE];
    va_list arguments;

    if (code == 0)
        return 0;
    va_start(arguments, action);
    vsnprintf(text, sizeof(text), action, arguments);
    va_end(arguments);
    error_format(error, "%s cannot %s: %s", device->name, text, cause_of(-code));
    return code;
}

int ibverbs_explain_registration(const struct device *device, int code, uint64_t length,
                                 struct error *error)
{
    struct rlimit limit;

    if ((code != -ENOMEM && code != -EPERM) || getrlimit(RLIMIT_MEMLOCK, &limit) < 0 ||
        limit.rlim_cur == RLIM_INFINITY)
        return ibverbs_explain(device, code, error, "register %" PRIu64 " bytes", length);
    return refuse(error, -code,
                  "%s cannot register %" PRIu64 " bytes: the regions of all clients together must "
                  "fit in the daemon's memlock limit of %ju bytes (LimitMEMLOCK=, ulimit -l)",
                  device->name, length, (uintmax_t)limit.rlim_cur);
}
