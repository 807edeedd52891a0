#include "client/cli/session.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* "7", or "client:7" as the tree shows it. */
static bool parse_client(const char *text, uint64_t *id)
{
    static const char prefix[] = "client:";

    if (strncmp(text, prefix, strlen(prefix)) == 0)
        text += strlen(prefix);
    return parse_number(text, UINT64_MAX, id);
}

/* Returns whether the client is out. */
static bool kick(struct verbsd *session, uint64_t id, bool may_be_gone)
{
    Verbsd__Request request = VERBSD__REQUEST__INIT;
    Verbsd__KickClient body = VERBSD__KICK_CLIENT__INIT;
    int result;

    body.client = id;
    request.body_case = VERBSD__REQUEST__BODY_KICK_CLIENT;
    request.kick_client = &body;
    result = rpc_call(session, &request, -1, NULL);
    if (result == 0)
        printf("Disconnected client %" PRIu64 ".\n", id);
    if (result == 0 || (result == -ESRCH && may_be_gone))
        return true;
    fail("cannot disconnect client %" PRIu64 ": %s", id, verbsd_last_error());
    return false;
}

static bool kick_named(struct verbsd *session, char **names)
{
    bool good = true;
    uint64_t id;

    for (; *names; names++)
        good &= parse_client(*names, &id) && kick(session, id, false);
    return good;
}

static bool kick_matching(struct verbsd *session, const struct arguments *filter)
{
    struct listing clients;
    bool good = session_list_clients(session, filter, &clients);

    if (good && !clients.count) {
        fail("no client in sight matches");
        good = false;
    }
    for (size_t i = 0; i < clients.count; i++)
        good &= kick(session, ((Verbsd__Client *)clients.items[i])->id, true);
    listing_clear(&clients);
    return good;
}

static int run_kick(const struct arguments *arguments)
{
    bool filtered = arguments->given & (OPTION_PID | OPTION_USER);
    struct verbsd *session;
    uint64_t id;
    bool good;

    if (filtered == (arguments->operands[0] != NULL))
        return fail_usage("kick takes either client ids, or --pid or --user");
    for (char **name = arguments->operands; *name; name++)
        if (!parse_client(*name, &id))
            return fail_usage("'%s' is not a client id", *name);

    session = session_open(arguments->socket);
    good = session && (filtered ? kick_matching(session, arguments)
                                : kick_named(session, arguments->operands));
    verbsd_disconnect(session);
    return good ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command kick_command = {
    .name = "kick",
    .operands = "[CLIENT]...",
    .summary = "Disconnect clients, which destroys their objects",
    .details = "CLIENT is an id from 'verbsctl tree'. The processes themselves go on.\n",
    .options = OPTION_PID | OPTION_USER,
    .run = run_kick,
};
