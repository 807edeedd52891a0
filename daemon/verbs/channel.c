/* Completion channels. They are the daemon's alone: no device knows of them. */
#include "daemon/verbs/verbs.h"

static void release_channel(struct object *object)
{
    event_stream_free(((struct channel *)object)->events);
}

static const struct object_class channel_class = {
    .kind = KIND_CHANNEL,
    .size = sizeof(struct channel),
    .release = release_channel,
};

int serve_create_channel(struct call *call, const Verbsd__Target *request)
{
    struct context *context;
    struct channel *channel;
    int result = call_find(call, request->handle, KIND_CONTEXT, &context);

    if (result < 0)
        return result;
    result = object_new(&channel_class, &context->object, &channel, &call->error);
    if (result < 0)
        return result;
    result = event_stream_new(call->client, &call->descriptor, &channel->events, &call->error);
    return call_created(call, &channel->object, result);
}
