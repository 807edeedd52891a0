#include "daemon/core/context.h"

#include "daemon/core/activity.h"
#include "proto/names.h"

int context_lacks(const struct context *context, const char *what, struct error *error)
{
    return refuse(error, EOPNOTSUPP, "%s does not offer %s", context->device->name, what);
}

static bool is_failure(enum ibv_event_type type)
{
    return type == IBV_EVENT_CQ_ERR || type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
           type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_SRQ_ERR ||
           type == IBV_EVENT_PATH_MIG_ERR || type == IBV_EVENT_DEVICE_FATAL;
}

void context_send_event(struct object *object, enum ibv_event_type type, uint8_t port,
                        const char *reason)
{
    Verbsd__AsyncEvent body = VERBSD__ASYNC_EVENT__INIT;
    Verbsd__Event event = VERBSD__EVENT__INIT;
    struct error summary;

    if (is_failure(type)) {
        error_format(&summary, "%s%s%s", event_type_name(type), reason ? ": " : "",
                     reason ? reason : "");
        activity_failed(object, summary.text);
    }
    if (!object->context->events)
        return;
    body.event_type = type;
    body.handle = object->handle;
    body.port_num = port;
    if (reason)
        body.reason = (char *)reason;
    event.body_case = VERBSD__EVENT__BODY_ASYNC_EVENT;
    event.async_event = &body;
    /* One that does not fit is dropped: the client has left thousands unread. */
    event_stream_send(object->context->events, &event);
}

void context_lose(struct context *context)
{
    struct client *client = context->object.client;

    if (context->lost)
        return;
    context->lost = true;
    context_send_event(&context->object, IBV_EVENT_DEVICE_FATAL, 0, "the device was removed");
    list_append(&client->lost_contexts, &context->lost_link);
    task_schedule(&client->attention);
}
