#include "client/cli/session.h"

#include <stdlib.h>

static int run_reload(const struct arguments *arguments)
{
    struct verbsd *session = session_open(arguments->socket);
    Verbsd__Request request = VERBSD__REQUEST__INIT;
    Verbsd__Empty empty = VERBSD__EMPTY__INIT;
    int status = EXIT_SUCCESS;

    if (!session)
        return EXIT_FAILURE;
    request.body_case = VERBSD__REQUEST__BODY_RELOAD;
    request.reload = &empty;
    if (rpc_call(session, &request, -1, NULL) < 0)
        status = fail("reload: %s", verbsd_last_error());
    verbsd_disconnect(session);
    return status;
}

const struct command reload_command = {
    .name = "reload",
    .summary = "Have the daemon read its configuration again, and wait for the result",
    .details = "For root and the daemon's own user. The daemon's log says what changed.\n",
    .run = run_reload,
};
