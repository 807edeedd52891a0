/* Taking the results of submitted calls. */
#include "client/lib/submit.h"

#include "client/lib/transport.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

static bool has_finished(const void *connection)
{
    return !list_is_empty(&((const struct verbsd *)connection)->finished);
}

void submit_update_readiness(struct verbsd *connection)
{
    bool finished = has_finished(connection);
    bool output = frame_queue_length(&connection->output);

    if (finished != connection->signals_finished) {
        eventfd_t count;

        if (finished)
            eventfd_write(connection->finished_signal, 1);
        else
            eventfd_read(connection->finished_signal, &count);
        connection->signals_finished = finished;
    }
    if (output != connection->signals_output) {
        struct epoll_event event = {.events = EPOLLIN | (output ? EPOLLOUT : 0)};

        epoll_ctl(connection->epoll, EPOLL_CTL_MOD, connection->socket.fd, &event);
        connection->signals_output = output;
    }
}

static int make_epoll(struct verbsd *connection)
{
    struct epoll_event event = {.events = EPOLLIN};
    int epoll, error;

    if (connection->finished_signal < 0)
        connection->finished_signal =
            process_avoid_standard_streams(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (connection->finished_signal < 0)
        return fail_errno("cannot make an eventfd");
    epoll = process_avoid_standard_streams(epoll_create1(EPOLL_CLOEXEC));
    if (epoll < 0)
        return fail_errno("cannot make an epoll descriptor");
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, connection->socket.fd, &event) < 0 ||
        epoll_ctl(epoll, EPOLL_CTL_ADD, connection->finished_signal, &event) < 0) {
        error = fail_errno("cannot add to an epoll descriptor");
        close(epoll);
        return error;
    }
    connection->epoll = epoll;
    return epoll;
}

int verbsd_get_fd(struct verbsd *connection)
{
    int result = connection_check(connection);

    if (result)
        return result;
    connection_lock(connection);
    result = connection->epoll >= 0 ? connection->epoll : make_epoll(connection);
    connection_unlock(connection);
    return result;
}

int verbsd_complete(struct verbsd *connection, int timeout_ms, void **tag, int *result)
{
    int error = connection_check_process(connection);

    if (error)
        return error;
    connection_lock(connection);
    if (!has_finished(connection))
        transport_wait(connection, has_finished, connection, deadline_after(timeout_ms));
    if (has_finished(connection)) {
        struct call *call = container_of(list_shift(&connection->finished), struct call, link);

        connection->uncompleted--;
        *tag = call->tag;
        *result = call_deliver(connection, call);
        free(call);
    } else {
        error = connection_check(connection);
        if (!error)
            error = fail(EAGAIN, "no request has finished");
    }
    connection_unlock(connection);
    return error;
}
