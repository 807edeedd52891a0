#include "daemon/verbs/verbs.h"

static int destroy_pd(struct object *object, struct error *error)
{
    return object->context->ops->dealloc_pd(((struct pd *)object)->hw, error);
}

static const struct object_class pd_class = {
    .kind = KIND_PD,
    .size = sizeof(struct pd),
    .destroy = destroy_pd,
};

static int alloc_on_device(struct call *call)
{
    struct pd *pd = call->subject;

    return pd->object.context->ops->alloc_pd(pd->object.context->hw, &pd->hw, &call->error);
}

int serve_alloc_pd(struct call *call, const Verbsd__Target *request)
{
    struct context *context;
    struct pd *pd;
    int result = call_find(call, request->handle, KIND_CONTEXT, &context);

    if (result < 0 || (result = object_new(&pd_class, &context->object, &pd, &call->error)) < 0)
        return result;
    call->subject = pd;
    return call_run_paused(call, context, NULL, alloc_on_device, call_finish_creation);
}
