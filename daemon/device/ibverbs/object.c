/* What all objects have in common: how libibverbs reports their failures, and how they end. */
#include "daemon/device/ibverbs/backend.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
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

static const char *const kind_names[KIND_COUNT] = {
    [KIND_MW] = "window", [KIND_QP] = "QP",     [KIND_AH] = "address handle", [KIND_SRQ] = "SRQ",
    [KIND_CQ] = "CQ",     [KIND_MR] = "region", [KIND_XRCD] = "XRC domain",   [KIND_PD] = "PD",
};

void ibverbs_object_add(struct ibverbs_context *context, struct ibverbs_object *object,
                        enum kind kind)
{
    object->kind = kind;
    list_append(&context->objects[kind], &object->link);
}

static int destroy_verbs_object(const struct ibverbs_object *object)
{
    switch (object->kind) {
    case KIND_MW:
        return ibv_dealloc_mw(object->mw);
    case KIND_QP:
        return ibv_destroy_qp(object->qp);
    case KIND_AH:
        return ibv_destroy_ah(object->ah);
    case KIND_SRQ:
        return ibv_destroy_srq(object->srq);
    case KIND_CQ:
        return ibv_destroy_cq(object->cq);
    case KIND_MR:
        return ibv_dereg_mr(object->mr);
    case KIND_XRCD:
        return ibv_close_xrcd(object->xrcd);
    default:
        return ibv_dealloc_pd(object->pd);
    }
}

int ibverbs_object_release(struct ibverbs_context *context, struct ibverbs_object *object,
                           struct error *error)
{
    int result = object->any ? verbs_status(destroy_verbs_object(object)) : 0;

    /* The kernel has destroyed it along with the device. Unread events may still name it. */
    if (result == -EIO)
        context->gone = true;
    else if (result < 0)
        return ibverbs_explain(context->base.device, result, error, "destroy the %s",
                               kind_names[object->kind]);
    object->any = NULL;
    return 0;
}

void ibverbs_object_free(struct ibverbs_object *object)
{
    list_remove(&object->link);
    free(object);
}

int ibverbs_object_destroy(struct device_context *context, struct ibverbs_object *object,
                           struct error *error)
{
    int result = ibverbs_object_release(context_of(context), object, error);

    if (result == 0)
        ibverbs_object_free(object);
    return result;
}
