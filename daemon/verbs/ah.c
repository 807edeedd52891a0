#include "daemon/core/settings.h"
#include "daemon/verbs/verbs.h"
#include "proto/convert.h"

int check_tenant_address(const struct client *client, const struct ibv_ah_attr *address,
                         struct error *error)
{
    const struct identity *who = &client->identity;

    if (!address->is_global)
        return 0;
    if (!config_allows(settings(), who, FABRIC_GID_INDEX, address->grh.sgid_index))
        return refuse(error, EACCES, "GID index %u is not among the gid_indexes of tenant %s",
                      address->grh.sgid_index, who->tenant);
    if (!config_allows(settings(), who, FABRIC_TRAFFIC_CLASS, address->grh.traffic_class))
        return refuse(error, EACCES,
                      "traffic class %u is not among the traffic_classes of tenant %s",
                      address->grh.traffic_class, who->tenant);
    return 0;
}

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
    result = check_tenant_address(call->client, &call->saved.ah_attr, &call->error);
    if (result < 0 ||
        (result = object_new(&ah_class, &pd->object, &call->subject, &call->error)) < 0)
        return result;
    return call_run(call, pd->object.context->device->blocks, create_on_device,
                    call_finish_creation);
}
