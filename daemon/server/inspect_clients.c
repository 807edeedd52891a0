#include "daemon/core/description.h"
#include "daemon/core/watch.h"
#include "daemon/server/inspect.h"

#include <inttypes.h>

#define CLIENTS_PER_PAGE 128
#define OBJECTS_PER_PAGE 128
#define SLOTS_PER_PAGE 65536

int serve_list_clients(struct call *call, const Verbsd__Page *request)
{
    static Verbsd__Clients page;
    static Verbsd__Client messages[CLIENTS_PER_PAGE], *pointers[CLIENTS_PER_PAGE];

    verbsd__clients__init(&page);
    page.clients = pointers;
    list_for_each (client, &clients, struct client, link) {
        if (client->id < request->cursor || !client_sees(call->client, client->account))
            continue;
        if (page.n_clients == CLIENTS_PER_PAGE) {
            page.next = client->id;
            break;
        }
        pointers[page.n_clients] = &messages[page.n_clients];
        describe_client(client, &messages[page.n_clients++]);
    }
    call_set_reply(call, CLIENTS, clients, &page);
    return 0;
}

/* One that is out of sight cannot be told from one that does not exist. */
static int find_client(struct call *call, uint64_t id, struct client **result)
{
    list_for_each (client, &clients, struct client, link) {
        if (client->id == id && client_sees(call->client, client->account)) {
            *result = client;
            return 0;
        }
    }
    return refuse(&call->error, ESRCH, "there is no client %" PRIu64 " in sight", id);
}

int serve_list_objects(struct call *call, const Verbsd__ListObjects *request)
{
    static Verbsd__Objects page;
    static struct description descriptions[OBJECTS_PER_PAGE];
    static Verbsd__Object *pointers[OBJECTS_PER_PAGE];
    struct client *client;
    int result = find_client(call, request->client, &client);

    if (result < 0)
        return result;
    verbsd__objects__init(&page);
    page.objects = pointers;
    for (uint64_t slot = request->cursor; slot < client->handles.count; slot++) {
        const struct object *object = handle_table_at(&client->handles, slot);

        if (page.n_objects == OBJECTS_PER_PAGE || slot - request->cursor == SLOTS_PER_PAGE) {
            page.next = slot;
            break;
        }
        if (!object || !object->visible)
            continue;
        pointers[page.n_objects] = &descriptions[page.n_objects].message;
        describe_object(object, &descriptions[page.n_objects++]);
    }
    call_set_reply(call, OBJECTS, objects, &page);
    return 0;
}

int serve_kick_client(struct call *call, const Verbsd__KickClient *request)
{
    struct client *client;
    struct error reason;
    int result;

    if (call->client->identity.tenant)
        return refuse(&call->error, EPERM, "nobody can kick clients through a tenant's socket");
    result = find_client(call, request->client, &client);
    if (result < 0)
        return result;
    error_format(&reason, "kicked by uid %u", call->client->identity.uid);
    client_dismiss(client, ECONNABORTED, reason.text);
    return 0;
}

int serve_watch(struct call *call, const Verbsd__Watch *request)
{
    return watch_start(call->client, &call->descriptor, request->session, request->types,
                       &call->error);
}
