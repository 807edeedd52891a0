/* --explain, and the warning that no device was opened. */
#include "client/cli/run/parts.h"
#include "proto/handle.h"
#include "proto/names.h"
#include "util/macros.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

/* For processes that the command left running, which may never report. */
#define LAST_REPORTS_WAIT_MS 3000
/* So that a flood of events does not hold up signals. */
#define EVENTS_PER_TURN 256

#define TYPE(name) VERBSD__ACTIVITY__TYPE__TYPE_##name
#define TYPE_BIT(name) (1U << TYPE(name))

bool run_watch_start(struct run_watch *watch, struct verbsd *connection, bool explains)
{
    Verbsd__Watch filter = VERBSD__WATCH__INIT;
    int result;

    *watch = (struct run_watch){.connection = connection, .fd = -1, .explains = explains};
    if (getrandom(&watch->session, sizeof(watch->session), 0) < 0)
        watch->session = monotonic_ns();
    watch->session |= 1;

    filter.session = watch->session;
    filter.types = TYPE_BIT(OPEN) | TYPE_BIT(LOST);
    if (explains)
        filter.types |=
            TYPE_BIT(CONNECT) | TYPE_BIT(DISCONNECT) | TYPE_BIT(FAILURE) | TYPE_BIT(REFUSAL);
    result = rpc_subscribe(watch->connection, REQUEST(WATCH, watch, &filter));
    if (result >= 0) {
        watch->fd = result;
        return true;
    }
    if (explains)
        fail("cannot explain: %s", verbsd_last_error());
    /* A warning is not worth failing for, when many commands run at once. */
    watch->may_have_opened = true;
    run_watch_stop(watch);
    return !explains;
}

void run_watch_stop(struct run_watch *watch)
{
    if (!watch->connection)
        return;
    if (watch->fd >= 0)
        close(watch->fd);
    verbsd_disconnect(watch->connection);
    watch->connection = NULL;
    watch->fd = -1;
}

/* In one write, so that the command's own output does not tear it. */
static void tell(const Verbsd__Activity *activity, const char *what, const char *text)
{
    char *command = escaped_copy(activity->client->command), *escaped = escaped_copy(text);

    fail("%s[%u]: %s %s", command, activity->client->pid, what, escaped);
    free(escaped);
    free(command);
}

static void tell_left_behind(const Verbsd__Activity *activity)
{
    char text[1024] = "";
    size_t length = 0;

    for (size_t i = 0; i < activity->n_left_behind && length < sizeof(text); i++) {
        const Verbsd__KindCount *left = activity->left_behind[i];

        /* Buffers are the libraries' own. */
        if (left->kind != VERBSD__KIND__KIND_BUFFER)
            length += snprintf(text + length, sizeof(text) - length, "%s%s", length ? ", " : "",
                               count_word(left->count, kind_label(left->kind)).text);
    }
    if (length)
        tell(activity, "left undestroyed:", text);
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static void tell_refusal(const Verbsd__Activity *activity)
{
    const char *text = activity->text;

    /* ibv_close_device() goes on to destroy the children. */
    if (starts_with(text, "destroy: context "))
        tell(activity, "closed a device early:", text + strlen("destroy: "));
    /* Programs find the GIDs by trying every entry of the table. */
    else if (!starts_with(text, "query_gid:"))
        tell(activity, "refused", text);
}

static void take_activity(struct run_watch *watch, const Verbsd__Activity *activity)
{
    if (activity->type == TYPE(OPEN) || activity->type == TYPE(LOST))
        watch->may_have_opened = true;
    if (activity->type == TYPE(LOST) && watch->explains)
        fail("%s came too fast to explain", count_word(activity->lost, "event").text);
    if (!activity->client)
        return;

    switch (activity->type) {
    case TYPE(CONNECT):
        watch->connections++;
        break;
    case TYPE(DISCONNECT):
        watch->connections -= watch->connections > 0;
        tell_left_behind(activity);
        break;
    case TYPE(FAILURE):
        tell(activity, "failed:", activity->text);
        break;
    case TYPE(REFUSAL):
        tell_refusal(activity);
        break;
    default:
        break;
    }
}

/* Returns whether there may be more. */
static bool read_one(struct run_watch *watch, int timeout_ms)
{
    Verbsd__Event *event;
    int result;

    if (watch->fd < 0)
        return false;
    result = rpc_read_event(watch->connection, watch->fd, timeout_ms, &event);
    if (result == -EAGAIN || result == -EINTR)
        return result == -EINTR;
    if (result < 0) {
        fail("%s", verbsd_last_error());
        watch->may_have_opened = true;
        run_watch_stop(watch);
        return false;
    }
    if (event->body_case == VERBSD__EVENT__BODY_ACTIVITY)
        take_activity(watch, event->activity);
    rpc_free_event(event);
    /* The connection counts against the user's quota. */
    if (watch->may_have_opened && !watch->explains)
        run_watch_stop(watch);
    return true;
}

void run_watch_read(struct run_watch *watch)
{
    for (int i = 0; i < EVENTS_PER_TURN; i++)
        if (!read_one(watch, 0))
            break;
}

void run_watch_finish(struct run_watch *watch, const char *program)
{
    uint64_t deadline = monotonic_ns() + LAST_REPORTS_WAIT_MS * NS_PER_MS;

    /* The daemon publishes an activity before it replies, so only disconnections are still due. */
    for (uint64_t now; (now = monotonic_ns()) < deadline;)
        if (!read_one(watch, watch->connections ? (int)((deadline - now) / NS_PER_MS) : 0))
            break;
    if (!watch->may_have_opened)
        fail("warning: %s never opened an RDMA device through verbsd", program);
}
