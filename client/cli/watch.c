#include "client/cli/describe.h"
#include "client/cli/session.h"
#include "proto/frame.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_wanted(const Verbsd__Activity *activity, const struct arguments *filter)
{
    if (!activity->client)
        return true;
    if (filter->device &&
        (!activity->object || strcmp(activity->object->device, filter->device) != 0))
        return false;
    return client_matches(activity->client, filter);
}

/* Ends only when the daemon or the reader does. */
static int follow(struct verbsd *session, int events, const struct arguments *arguments)
{
    fprintf(stderr, "verbsctl: watching %s\n", socket_path_or_default(arguments->socket));
    while (fflush(stdout) == 0) {
        Verbsd__Event *event;
        int result = rpc_read_event(session, events, -1, &event);

        if (result == -EINTR)
            continue;
        if (result < 0)
            return fail("%s", verbsd_last_error());
        if (event->body_case == VERBSD__EVENT__BODY_ACTIVITY &&
            is_wanted(event->activity, arguments)) {
            if (arguments->given & OPTION_JSON)
                print_json_line(activity_json(event->activity));
            else
                activity_print(stdout, event->activity);
        }
        rpc_free_event(event);
    }
    return EXIT_FAILURE;
}

static int run_watch(const struct arguments *arguments)
{
    struct verbsd *session = session_open(arguments->socket);
    Verbsd__Request request = VERBSD__REQUEST__INIT;
    Verbsd__Watch watch = VERBSD__WATCH__INIT;
    int events, status;

    if (!session)
        return EXIT_FAILURE;
    request.body_case = VERBSD__REQUEST__BODY_WATCH;
    request.watch = &watch;
    events = rpc_subscribe(session, &request);
    if (events < 0) {
        status = fail("%s", verbsd_last_error());
    } else {
        status = follow(session, events, arguments);
        close(events);
    }
    verbsd_disconnect(session);
    return status;
}

const struct command watch_command = {
    .name = "watch",
    .summary = "Follow connects, creates, destroys and failures as they happen",
    .details = "Prints a line for each, until interrupted. With --json, each is one object.\n",
    .options = OPTION_JSON | OPTION_PID | OPTION_USER | OPTION_DEVICE,
    .run = run_watch,
};
