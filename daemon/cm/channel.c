/* Events wait here until they are fetched. The event socket only says that there are some. */
#include "daemon/cm/cm.h"
#include "daemon/cm/objects.h"
#include "daemon/core/activity.h"

static void release_channel(struct object *object)
{
    event_stream_free(((struct cm_channel *)object)->stream);
}

static const struct object_class channel_class = {
    .kind = KIND_CM_CHANNEL,
    .size = sizeof(struct cm_channel),
    .release = release_channel,
};

int serve_cm_create_channel(struct call *call, const Verbsd__Empty *request)
{
    Verbsd__Event event = VERBSD__EVENT__INIT;
    struct cm_channel *channel;
    int result = object_new(&channel_class, call->client->root, &channel, &call->error);

    if (result < 0)
        return result;
    list_init(&channel->queue);
    event.body_case = VERBSD__EVENT__BODY_CM_CHANNEL;
    event.cm_channel = channel->object.handle;
    channel->announcement.data = channel->announcement_bytes;
    channel->announcement.size = verbsd__event__pack(&event, channel->announcement_bytes);
    result = event_stream_new(call->client, &call->descriptor, &channel->stream, &call->error);
    return call_created(call, &channel->object, result);
}

static struct cm_channel *channel_of(const struct cm_id *id)
{
    const struct cm_id *listener = cm_id_listener(id);

    return (struct cm_channel *)(listener ? listener : id)->object.owner.to;
}

static void announce(struct cm_channel *channel)
{
    if (channel->announced || list_is_empty(&channel->queue))
        return;
    channel->announced = true;
    event_stream_post(channel->stream, &channel->announcement);
}

static struct cm_param *param_of(struct cm_id *id, enum rdma_cm_event_type type)
{
    if (type == RDMA_CM_EVENT_REJECTED || type == RDMA_CM_EVENT_UNREACHABLE)
        return &id->rejection;
    if (type == RDMA_CM_EVENT_CONNECT_REQUEST || type == RDMA_CM_EVENT_CONNECT_RESPONSE ||
        (type == RDMA_CM_EVENT_ESTABLISHED && id->space == RDMA_PS_UDP))
        return &id->greeting;
    return NULL;
}

void cm_channel_queue(struct cm_id *id, const struct cm_event *event)
{
    struct waiting_event *waiting = &id->events[event->type];
    struct cm_param *param = param_of(id, event->type);
    struct cm_channel *channel = channel_of(id);

    /* Only RDMA_CM_EVENT_ADDR_CHANGE can come again unasked, and twice says no more than once. */
    if (list_is_linked(&waiting->link))
        return;
    *waiting = (struct waiting_event){.id = id, .reason = event->reason, .status = event->status};
    if (param && event->param) {
        *param = *event->param;
        waiting->has_param = true;
    }
    list_append(&channel->queue, &waiting->link);
    announce(channel);
}

static void reply_event(struct call *call, struct cm_channel *channel,
                        const struct waiting_event *waiting)
{
    static Verbsd__CmEvent message;
    static struct cm_route_message route;
    static struct cm_param_message param;
    struct cm_id *id = waiting->id, *listener = cm_id_listener(id);

    verbsd__cm_event__init(&message);
    message.event = waiting - id->events;
    message.status = waiting->status;
    message.id = id->object.handle;
    if (waiting->reason)
        message.reason = (char *)waiting->reason;
    if (waiting->has_param) {
        cm_param_to_message(param_of(id, message.event), &param);
        message.param = &param.param;
    }
    cm_route_to_message(&id->route, &route);
    message.route = &route.route;
    if (listener) {
        message.listen_id = listener->object.handle;
        listener->unfetched--;
        object_move(&id->object, &channel->object);
        object_publish(&id->object);
    }
    call_set_reply(call, CM_EVENT, cm_event, &message);
}

int serve_cm_get_event(struct call *call, const Verbsd__CmGetEvent *request)
{
    struct cm_channel *channel;
    int result = call_find(call, request->channel, KIND_CM_CHANNEL, &channel);

    if (result < 0)
        return result;
    if (!request->leave && !list_is_empty(&channel->queue))
        reply_event(call, channel,
                    container_of(list_shift(&channel->queue), struct waiting_event, link));
    channel->announced = false;
    announce(channel);
    return 0;
}

int serve_cm_migrate(struct call *call, const Verbsd__CmMigrate *request)
{
    struct cm_channel *from, *to;
    struct cm_id *id;
    int result = call_find(call, request->id, KIND_CM_ID, &id);

    if (result < 0 || (result = call_find(call, request->channel, KIND_CM_CHANNEL, &to)) < 0)
        return result;
    from = channel_of(id);
    if (from == to)
        return 0;
    list_for_each_safe (waiting, &from->queue, struct waiting_event, link) {
        if (waiting->id != id && cm_id_listener(waiting->id) != id)
            continue;
        list_remove(&waiting->link);
        list_append(&to->queue, &waiting->link);
    }
    object_move(&id->object, &to->object);
    announce(to);
    return 0;
}
