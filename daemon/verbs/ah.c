#include "daemon/verbs/fabric.h"
#include "daemon/verbs/verbs.h"
#include "proto/convert.h"

static int destroy_ah(struct object *object, struct error *error)
{
    return object->context->ops->destroy_ah(((struct ah *)object)->hw, error);
}

static const struct object_class ah_class = {
    .kind = KIND_AH,
    .size = sizeof(struct ah),
    .destroy = destroy_ah,
};

static int create_on_device(struct call *call)
{
    struct ah *ah = call->subject;
    struct pd *pd = (struct pd *)ah->object.owner.to;

    return ah->object.context->ops->create_ah(pd->hw, &call->saved.ah_attr, &ah->hw, &call->error);
}

int serve_create_ah(struct call *call, const Verbsd__CreateAh *request)
{
    const char *misfit = ah_attr_from_message(request->attr, &call->saved.ah_attr);
    struct pd *pd;
    int result = call_find(call, request->pd, KIND_PD, &pd);

    if (result < 0)
        return result;
    if (misfit)
        return refuse(&call->error, EINVAL, "the value of %s does not fit", misfit);
    result = fabric_check_address(call->client, &call->saved.ah_attr, &call->error);
    if (result < 0 ||
        (result = object_new(&ah_class, &pd->object, &call->subject, &call->error)) < 0)
        return result;
    return call_run(call, pd->object.context->device->blocks, create_on_device,
                    call_finish_creation);
}
