#include "client/lib/objects/events.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* Puts the daemon's end in the call, and gives the library's, or an error. */
static int attach_socket(struct call *call)
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return fail_errno("cannot make an event socket");
    for (int side = 0; side < 2; side++) {
        ends[side] = process_avoid_standard_streams(ends[side]);
        if (ends[side] < 0) {
            int error = fail_errno("cannot make an event socket");

            close(ends[!side]);
            return error;
        }
    }
    call->has_descriptor = call->owns_descriptor = true;
    call->descriptor = ends[1];
    return ends[0];
}

int event_source_create(struct verbsd *connection, struct call *call, Verbsd__Request *request,
                        const struct submission *submission)
{
    struct event_source *source = call->object ? malloc(sizeof(*source)) : NULL;
    int fd = source ? attach_socket(call) : fail_no_memory();

    if (fd < 0) {
        free(source);
        return object_abort(connection, call->object, fd);
    }
    *source = (struct event_source){.fd = fd, .holders = 1};
    call->object->events = source;
    return object_create(connection, call, request, submission);
}

/* As rpc_read_event(), but the end of the stream is -EPIPE, with no sentence. */
static int read_event(struct verbsd *connection, int fd, uint64_t deadline, Verbsd__Event **event)
{
    uint8_t packet[PROTOCOL_MAX_EVENT_SIZE];
    ssize_t size;

    while ((size = recv(fd, packet, sizeof(packet), MSG_DONTWAIT)) < 0 && errno == EAGAIN) {
        struct pollfd wanted[] = {{.fd = fd, .events = POLLIN},
                                  {.fd = connection->socket.fd, .events = POLLRDHUP}};
        int left_ms = deadline_left_ms(deadline);
        int ready = poll(wanted, ARRAY_SIZE(wanted), left_ms);

        /* poll() reports a signal even when it does not wait. */
        if (ready < 0 && (left_ms != 0 || errno != EINTR))
            return fail_errno("the wait for an event ended");
        if (ready <= 0)
            return fail(EAGAIN, "no event has come");
        if (!wanted[0].revents)
            return -EPIPE;
    }
    if (!size || (size < 0 && errno == ECONNRESET))
        return -EPIPE;
    if (size < 0)
        return fail_errno("cannot read an event");
    *event = verbsd__event__unpack(NULL, size, packet);
    return *event ? 0 : fail(EPROTO, "verbsd at %s sent a bad event", connection->path);
}

static int read_until_taken(struct verbsd *connection, int fd, uint64_t deadline,
                            bool (*take)(struct verbsd *, const Verbsd__Event *, void *),
                            void *result)
{
    for (bool taken = false; !taken;) {
        Verbsd__Event *event;
        int error = read_event(connection, fd, deadline, &event);

        if (error)
            return error;
        connection_lock(connection);
        taken = take(connection, event, result);
        connection_unlock(connection);
        rpc_free_event(event);
    }
    return 0;
}

int event_next(struct verbsd *connection, uint64_t id, enum kind kind, int timeout_ms,
               bool (*take)(struct verbsd *connection, const Verbsd__Event *event, void *result),
               void *result)
{
    struct event_source *source;
    struct object *object;
    int error = object_lock(connection, id, kind, &object);

    if (error)
        return error;
    source = object->events;
    source->holders++;
    connection_unlock(connection);

    pthread_cleanup_push(event_source_put, source);
    error = read_until_taken(connection, source->fd, deadline_after(timeout_ms), take, result);
    pthread_cleanup_pop(true);
    return error == -EPIPE ? object_fault(connection, id, kind) : error;
}

int rpc_subscribe(struct verbsd *connection, Verbsd__Request *request)
{
    struct call call = {0};
    int error, fd = attach_socket(&call);

    if (fd < 0)
        return fd;
    error = call_run(connection, &call, request, NULL);
    if (error)
        close(fd);
    return error ?: fd;
}

int rpc_read_event(struct verbsd *connection, int fd, int timeout_ms, Verbsd__Event **event)
{
    int error = connection_check_process(connection)
                    ?: read_event(connection, fd, deadline_after(timeout_ms), event);

    if (error != -EPIPE)
        return error;
    error = call_synchronize(connection);
    return error ?: fail(ENOTCONN, "verbsd at %s ended the events", connection->path);
}

void rpc_free_event(Verbsd__Event *event)
{
    if (event)
        verbsd__event__free_unpacked(event, NULL);
}

int cm_channel_fetch(struct verbsd *connection, uint64_t channel, struct call *call)
{
    int result = call_run(
        connection, call,
        REQUEST_WITH(CM_GET_EVENT, cm_get_event, .channel = channel, .leave = !call->output), NULL);

    /* The channel would stay silent for ever. */
    if (result == -ENOMEM && !call->done) {
        connection_lock(connection);
        connection_end(connection, ENOTCONN, "was left, since memory ran out");
        connection_unlock(connection);
    }
    return result;
}

uint64_t cm_channel_of(struct verbsd *connection, uint64_t id)
{
    struct object *object;
    uint64_t channel;

    if (handle_kind(id) != KIND_CM_ID || connection_check_process(connection))
        return 0;
    connection_lock(connection);
    object = table_find(&connection->table, id);
    channel = object ? object->uses[0].id : 0;
    connection_unlock(connection);
    return channel;
}

void cm_channel_refresh(struct verbsd *connection, uint64_t channel)
{
    struct object *object;
    bool was_announced;
    char byte;

    if (!channel)
        return;
    connection_lock(connection);
    object = table_find(&connection->table, channel);
    was_announced = object && recv(object->events->fd, &byte, 1, MSG_DONTWAIT) > 0;
    connection_unlock(connection);
    if (was_announced)
        cm_channel_fetch(connection, channel, &(struct call){0});
}
