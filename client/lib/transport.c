#include "client/lib/transport.h"

#include "client/lib/rpc.h"
#include "client/lib/stall.h"

#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#define RECEIVE_SIZE 16384
/* A thread that waits for room does not hear of replies, so it looks again this often. */
#define ROOM_WAIT_MS 1
#define FAREWELL_WAIT_MS 1000

static void drop_output(struct verbsd *connection)
{
    connection->sent_bytes += frame_queue_length(&connection->output);
    frame_queue_clear(&connection->output);
    while (!list_is_empty(&connection->attachments))
        call_detach(list_first(&connection->attachments, struct call, attachment_link));
}

void transport_end(struct verbsd *connection, int error, const char *format, ...)
{
    char *reason = connection->end_reason;
    va_list arguments;
    int length;

    if (connection_has_ended(connection))
        return;
    length = snprintf(reason, ERROR_TEXT_SIZE, "verbsd at %s ", connection->path);
    va_start(arguments, format);
    vsnprintf(reason + length, ERROR_TEXT_SIZE - length, format, arguments);
    va_end(arguments);
    atomic_store_explicit(&connection->ended, true, memory_order_release);

    /* This wakes every thread that waits on the socket, and the program's event loop. */
    shutdown(connection->socket.fd, SHUT_RDWR);
    drop_output(connection);
    while (!list_is_empty(&connection->unanswered))
        call_fail(connection, list_first(&connection->unanswered, struct call, link), error);
    pthread_cond_broadcast(&connection->progress);
}

static ssize_t send_bytes(int socket, uint8_t *data, size_t size, int descriptor)
{
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof(int))];
    } control;
    struct iovec vector = {.iov_base = data, .iov_len = size};
    struct msghdr message = {.msg_iov = &vector,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof(control)};

    if (descriptor < 0)
        return send(socket, data, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    memset(&control, 0, sizeof(control));
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    control.header.cmsg_len = CMSG_LEN(sizeof(int));
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof(int));
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* Sends up to the next frame with a descriptor, which has to begin a sendmsg() of its own. */
static ssize_t send_some(struct verbsd *connection)
{
    struct frame_queue *output = &connection->output;
    size_t size = frame_queue_length(output);
    struct call *carrier = NULL;
    ssize_t sent;

    list_for_each (call, &connection->attachments, struct call, attachment_link) {
        if (call->position != connection->sent_bytes) {
            size = call->position - connection->sent_bytes;
            break;
        }
        carrier = call;
    }
    sent = send_bytes(connection->socket.fd, output->data + output->start, size,
                      carrier ? carrier->descriptor : -1);
    if (sent > 0) {
        output->start += sent;
        connection->sent_bytes += sent;
        if (carrier)
            call_detach(carrier);
    }
    return sent;
}

void transport_flush(struct verbsd *connection)
{
    connection->batched = 0;
    while (frame_queue_length(&connection->output)) {
        if (send_some(connection) >= 0 || errno == EINTR)
            continue;
        /* After a hang-up there may still be a reply to read that says why. */
        if (errno == EPIPE || errno == ECONNRESET)
            drop_output(connection);
        else if (errno != EAGAIN)
            transport_end(connection, ENOTCONN, "cannot be written to: %m");
        return;
    }
    connection->output.start = connection->output.end = 0;
}

/* Takes over `reply`. */
static void dispatch(struct verbsd *connection, Verbsd__Reply *reply)
{
    struct call *oldest = list_first(&connection->unanswered, struct call, link);

    if (!reply->id && reply->error) {
        /* The cause is the result of verbsd_connect(); later calls just lose their daemon. */
        transport_end(connection, connection->client_id ? ENOTCONN : reply_errno(reply),
                      "closed the connection: %s", reply->reason);
    } else if (list_is_empty(&connection->unanswered) || oldest->id != reply->id) {
        transport_end(connection, ENOTCONN, "answered a request that was not made");
    } else {
        call_answer(connection, oldest, reply);
        return;
    }
    rpc_free_reply(reply);
}

static void dispatch_input(struct verbsd *connection)
{
    struct frame_queue *input = &connection->input;
    int ready;

    while (!connection_has_ended(connection) && (ready = frame_queue_ready(input))) {
        Verbsd__Reply *reply = NULL;

        if (ready > 0) {
            size_t size;
            const uint8_t *frame = frame_queue_take(input, &size);

            reply = verbsd__reply__unpack(NULL, size, frame);
        }
        if (reply)
            dispatch(connection, reply);
        else
            transport_end(connection, ENOTCONN, "sent a bad reply, or memory ran out reading it");
    }
    if (!frame_queue_length(input))
        input->start = input->end = 0;
}

/* As recv(). With `has_output`, room to send also ends the wait, with EAGAIN. */
static ssize_t receive_bytes(int socket, uint8_t *room, bool has_output, uint64_t deadline)
{
    struct pollfd wanted = {.fd = socket, .events = POLLIN | (has_output ? POLLOUT : 0)};

    if (deadline == NO_DEADLINE && !has_output)
        return recv(socket, room, RECEIVE_SIZE, 0);
    if (deadline && poll(&wanted, 1, deadline_left_ms(deadline)) < 0)
        return -1;
    return recv(socket, room, RECEIVE_SIZE, MSG_DONTWAIT);
}

/* Gives whether any bytes came. */
static bool receive(struct verbsd *connection, uint64_t deadline)
{
    uint8_t *room = frame_queue_reserve(&connection->input, RECEIVE_SIZE);
    bool has_output = frame_queue_length(&connection->output);
    ssize_t size;
    int error;

    if (!room) {
        transport_end(connection, ENOTCONN, "cannot be read from: out of memory");
        return false;
    }
    connection->has_reader = true;
    pthread_mutex_unlock(&connection->lock);
    size = receive_bytes(connection->socket.fd, room, has_output, deadline);
    error = errno;
    pthread_mutex_lock(&connection->lock);
    connection->has_reader = false;

    if (size > 0) {
        connection->input.end += size;
        dispatch_input(connection);
    } else if (!size || error == ECONNRESET) {
        transport_end(connection, ENOTCONN, "closed the connection");
    } else if (error != EAGAIN && error != EINTR) {
        errno = error;
        transport_end(connection, ENOTCONN, "cannot be read from: %m");
    }
    pthread_cond_broadcast(&connection->progress);
    return size > 0;
}

static void wait_for_room(struct verbsd *connection)
{
    struct pollfd wanted = {.fd = connection->socket.fd, .events = POLLOUT};

    pthread_mutex_unlock(&connection->lock);
    poll(&wanted, 1, ROOM_WAIT_MS);
    pthread_mutex_lock(&connection->lock);
}

static void wait_for_reader(struct verbsd *connection, uint64_t deadline)
{
    struct timespec until = {.tv_sec = (time_t)(deadline / NS_PER_S),
                             .tv_nsec = (long)(deadline % NS_PER_S)};

    if (deadline == NO_DEADLINE)
        pthread_cond_wait(&connection->progress, &connection->lock);
    else
        pthread_cond_clockwait(&connection->progress, &connection->lock, CLOCK_MONOTONIC, &until);
}

void transport_wait(struct verbsd *connection, bool (*is_done)(const void *subject),
                    const void *subject, uint64_t deadline)
{
    connection->waiters++;
    while (!is_done(subject)) {
        transport_flush(connection);
        if (connection_has_ended(connection))
            break;
        if (!connection->has_reader) {
            if (receive(connection, deadline))
                continue;
        } else if (deadline && frame_queue_length(&connection->output)) {
            wait_for_room(connection);
        } else if (deadline) {
            wait_for_reader(connection, deadline);
        }
        if (!deadline_left_ms(deadline))
            break;
    }
    connection->waiters--;
}

static bool never(const void *subject)
{
    return false;
}

void transport_look(struct verbsd *connection)
{
    struct pollfd wanted = {.fd = connection->socket.fd, .events = POLLRDHUP};
    int cancel_state, ready;

    /* Posts and polls are no cancellation points: their callers hold locks. */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    ready = poll(&wanted, 1, 0);
    pthread_setcancelstate(cancel_state, NULL);
    if (ready <= 0) {
        stall_probe(connection);
        return;
    }
    connection_lock(connection);
    transport_wait(connection, never, NULL, deadline_after(FAREWELL_WAIT_MS));
    connection_unlock(connection);
}
