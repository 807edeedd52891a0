#include "daemon/core/activity.h"

#include "daemon/core/description.h"
#include "daemon/core/watch.h"
#include "proto/names.h"

#include <inttypes.h>

/* Lines for one account: at once, and then per second. All accounts together get ten times that. */
#define LOG_BURST 100
#define LOG_RATE 10
#define DEBUG_BURST 5000
#define DEBUG_RATE 500
#define ALL_ACCOUNTS 10

#define TYPE(name) VERBSD__ACTIVITY__TYPE__TYPE_##name

struct report {
    Verbsd__Activity__Type type;
    int level;
    const char *verb, *text;
    const struct object *object;
    const uint64_t *left_behind;
};

static bool may_log(const struct client *client, int level)
{
    static struct log_limit shared_limit, shared_debug_limit;
    bool debug = level == LOG_DEBUG;
    struct log_limit *own = debug ? &client->account->debug_limit : &client->account->log_limit;
    unsigned burst = debug ? DEBUG_BURST : LOG_BURST, rate = debug ? DEBUG_RATE : LOG_RATE;

    if (!log_enabled(level) || !log_limit_allows(own, burst, rate))
        return false;
    if (!log_limit_allows(debug ? &shared_debug_limit : &shared_limit, burst * ALL_ACCOUNTS,
                          rate * ALL_ACCOUNTS)) {
        own->suppressed++;
        return false;
    }
    if (own->suppressed)
        log_write(level, NULL, "rate limit: suppressed %" PRIu64 " lines about uid %u",
                  own->suppressed, client->identity.uid);
    own->suppressed = 0;
    return true;
}

static void format_left_behind(const uint64_t *counts, char *text, size_t size)
{
    size_t used = 0;

    for (unsigned kind = 0; kind < KIND_COUNT && used < size; kind++)
        if (counts[kind])
            used += snprintf(text + used, size - used, "%s %" PRIu64 " %s", used ? "," : "leaving",
                             counts[kind], kind_name(kind));
}

static void log_report(const struct client *client, const struct report *report,
                       const struct description *description)
{
    const char *tenant = client->identity.tenant;
    char what[384] = "";
    struct log_subject subject = {
        .client = client->id,
        .pid = client->pid,
        .uid = client->identity.uid,
        .object = report->object ? report->object->handle : 0,
    };

    if (report->object)
        description_format(description, what, sizeof(what));
    else if (report->left_behind)
        format_left_behind(report->left_behind, what, sizeof(what));
    log_write(report->level, &subject, "client %" PRIu64 " (%s, pid %d, uid %u%s%s): %s%s%s%s%s",
              client->id, client->command, client->pid, client->identity.uid,
              tenant ? ", tenant " : "", tenant ? tenant : "", report->verb, *what ? " " : "", what,
              *report->text ? ": " : "", report->text);
}

static void broadcast_report(const struct client *client, const struct report *report,
                             struct description *description)
{
    Verbsd__Activity activity = VERBSD__ACTIVITY__INIT;
    Verbsd__Client who;
    struct kind_counts counts;

    describe_client(client, &who);
    activity.type = report->type;
    activity.client = &who;
    activity.text = (char *)report->text;
    if (report->object)
        activity.object = &description->message;
    if (report->left_behind) {
        activity.n_left_behind = describe_counts(report->left_behind, &counts);
        activity.left_behind = counts.pointers;
    }
    watch_broadcast(client, &activity);
}

static void publish(const struct client *client, struct report report)
{
    bool logged = may_log(client, report.level);
    bool watched = report.type != TYPE(NONE) && watch_is_wanted(client, report.type);
    struct description description;

    if (!logged && !watched)
        return;
    if (!report.text)
        report.text = "";
    if (report.object)
        describe_object(report.object, &description);
    if (logged)
        log_report(client, &report, &description);
    if (watched)
        broadcast_report(client, &report, &description);
}

void activity_connected(const struct client *client)
{
    publish(client, (struct report){.type = TYPE(CONNECT), .level = LOG_INFO, .verb = "connected"});
}

void activity_disconnected(const struct client *client, const uint64_t left_behind[KIND_COUNT])
{
    publish(client, (struct report){.type = TYPE(DISCONNECT),
                                    .level = client->farewell_code ? LOG_NOTICE : LOG_INFO,
                                    .verb = "disconnected",
                                    .text = client->farewell.text,
                                    .left_behind = left_behind});
}

void activity_created(const struct object *object)
{
    publish(object->client,
            (struct report){.type = object->class->kind == KIND_CONTEXT ? TYPE(OPEN) : TYPE(CREATE),
                            .level = LOG_DEBUG,
                            .verb = "created",
                            .object = object});
}

void activity_destroyed(const struct object *object)
{
    publish(object->client,
            (struct report){
                .type = TYPE(DESTROY), .level = LOG_DEBUG, .verb = "destroyed", .object = object});
}

void activity_failed(const struct object *object, const char *text)
{
    publish(object->client, (struct report){.type = TYPE(FAILURE),
                                            .level = LOG_INFO,
                                            .verb = "failure on",
                                            .text = text,
                                            .object = object});
}

void activity_access_dropped(const struct client *client, const char *text)
{
    publish(client, (struct report){
                        .type = TYPE(FAILURE), .level = LOG_INFO, .verb = "failure", .text = text});
}

void activity_refused(const struct client *client, const char *request, const char *reason)
{
    char text[ERROR_TEXT_SIZE + 64];

    snprintf(text, sizeof(text), "%s: %s", request, reason);
    publish(client, (struct report){
                        .type = TYPE(REFUSAL), .level = LOG_INFO, .verb = "refused", .text = text});
}

void activity_warn(const struct client *client, const struct object *object, const char *text)
{
    publish(client, (struct report){.level = LOG_WARNING,
                                    .verb = object ? "trouble with" : "turned away",
                                    .text = text,
                                    .object = object});
}
