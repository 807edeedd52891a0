/* The requests by which a client lets the daemon reach its memory. */
#include "daemon/core/activity.h"
#include "daemon/core/memory.h"
#include "daemon/core/settings.h"
#include "daemon/verbs/verbs.h"

static int share(struct call *call, bool pin_only)
{
    struct buffer *buffer;
    int result = buffer_new(call->client, &call->descriptor, pin_only, &buffer, &call->error);

    return result < 0 ? result : call_created(call, &buffer->object, 0);
}

int serve_share_buffer(struct call *call, const Verbsd__Empty *request)
{
    return share(call, false);
}

int serve_share_file(struct call *call, const Verbsd__Empty *request)
{
    return share(call, true);
}

static void report_access(struct address_space *space, const char *text)
{
    activity_access_dropped(container_of(space, struct client, space), text);
}

static int check_memory_file(struct call *call)
{
    return address_space_check_file(call->descriptor->fd, &call->error);
}

static int keep_memory_file(struct call *call, int result)
{
    struct client *client = call->client;
    int fd = call->descriptor->fd;

    if (result < 0)
        return result;
    client->space = (struct address_space){.fd = fd, .report = report_access};
    /*
     * Where there is another user, the loop must not take this one's faults. Nor is a process id
     * safe there: it may come to name a process that the client could not reach itself.
     */
    if (!settings_is_private())
        client->space.queue = &client->account->copies;
    else if (address_space_is_of(fd, client->pid))
        client->space.pid = client->pid;
    client->memory_file = call->descriptor;
    call->descriptor = NULL;
    return 0;
}

int serve_share_address_space(struct call *call, const Verbsd__Empty *request)
{
    if (!call->descriptor)
        return refuse(&call->error, EBADF, "the request needs a descriptor: /proc/self/mem");
    if (call->client->memory_file)
        return refuse(&call->error, EBUSY, "this connection has already shared its address space");
    return call_run(call, true, check_memory_file, keep_memory_file);
}
