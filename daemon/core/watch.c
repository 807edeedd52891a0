#include "daemon/core/watch.h"

#include <stdlib.h>

struct watch {
    struct list link;
    struct client *client;
    struct event_stream *stream;
    uint64_t session, lost;
    uint32_t types;
};

static struct list watches = LIST_INITIALIZER(watches);

static bool send_activity(struct watch *watch, Verbsd__Activity *activity)
{
    Verbsd__Event event = VERBSD__EVENT__INIT;
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    activity->time_ns = now.tv_sec * NS_PER_S + now.tv_nsec;
    event.body_case = VERBSD__EVENT__BODY_ACTIVITY;
    event.activity = activity;
    return event_stream_send(watch->stream, &event);
}

static void report_losses(void *data)
{
    struct watch *watch = data;
    Verbsd__Activity activity = VERBSD__ACTIVITY__INIT;

    activity.type = VERBSD__ACTIVITY__TYPE__TYPE_LOST;
    activity.lost = watch->lost;
    if (watch->lost && send_activity(watch, &activity))
        watch->lost = 0;
}

int watch_start(struct client *client, struct descriptor **socket, uint64_t session, uint32_t types,
                struct error *error)
{
    struct watch *watch;
    unsigned count = 0;
    int result;

    list_for_each (other, &watches, struct watch, link) {
        if (other->client == client)
            return refuse(error, EBUSY, "this connection already has a watch");
        count += other->client->account == client->account;
    }
    if (count >= MAX_WATCHES_PER_ACCOUNT)
        return refuse(error, EDQUOT, "a user or tenant can have at most %d watches",
                      MAX_WATCHES_PER_ACCOUNT);
    watch = malloc(sizeof(*watch));
    if (!watch)
        return refuse_no_memory(error);
    *watch = (struct watch){.client = client, .session = session, .types = types ? types : ~0U};
    result = event_stream_new(client, socket, &watch->stream, error);
    if (result < 0) {
        free(watch);
        return result;
    }
    event_stream_on_drain(watch->stream, report_losses, watch);
    list_append(&watches, &watch->link);
    return 0;
}

void watch_stop(const struct client *client)
{
    list_for_each (watch, &watches, struct watch, link) {
        if (watch->client == client) {
            list_remove(&watch->link);
            event_stream_free(watch->stream);
            free(watch);
            return;
        }
    }
}

static bool wants(const struct watch *watch, const struct client *about,
                  Verbsd__Activity__Type type)
{
    return (watch->types & 1U << type) && client_sees(watch->client, about->account) &&
           (!watch->session || watch->session == about->session);
}

bool watch_is_wanted(const struct client *about, Verbsd__Activity__Type type)
{
    list_for_each (watch, &watches, struct watch, link)
        if (wants(watch, about, type))
            return true;
    return false;
}

void watch_broadcast(const struct client *about, Verbsd__Activity *activity)
{
    list_for_each (watch, &watches, struct watch, link) {
        if (!wants(watch, about, activity->type))
            continue;
        report_losses(watch);
        if (watch->lost || !send_activity(watch, activity))
            watch->lost++;
    }
}
