#include "client/lib/call.h"

#include "client/lib/object.h"
#include "client/lib/rpc.h"
#include "client/lib/stall.h"
#include "client/lib/transport.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <verbsd_private.h>

#define MAX_UNCOMPLETED 4096
/* Enough requests to be worth a system call, and to keep the daemon busy while more are made. */
#define BATCH_SIZE 128

void rpc_free_reply(Verbsd__Reply *reply)
{
    if (reply)
        verbsd__reply__free_unpacked(reply, NULL);
}

void call_detach(struct call *call)
{
    list_remove(&call->attachment_link);
    if (call->owns_descriptor)
        close(call->descriptor);
    call->owns_descriptor = false;
}

static void release(struct verbsd *connection, struct call *call)
{
    call_detach(call);
    object_free(connection, call->object);
    rpc_free_reply(call->reply);
    call->object = NULL;
    call->reply = NULL;
}

int call_deliver(struct verbsd *connection, struct call *call)
{
    if (call->result < 0)
        last_error_set("%s", call->reason);
    else if (call->output)
        memcpy(call->output, call->value, call->value_size);
    release(connection, call);
    return call->result;
}

static void settle(struct verbsd *connection, struct call *call)
{
    list_remove(&call->link);
    call_detach(call);
    if (call->finish)
        call->finish(connection, call);
    call->done = true;
    if (call->mode == CALL_SUBMITTED) {
        /* Only a failure still needs its reply. The next reply reuses the memory while it is warm.
         */
        if (call->result >= 0)
            release(connection, call);
        list_append(&connection->finished, &call->link);
    } else if (call->mode == CALL_DETACHED) {
        release(connection, call);
        free(call);
    }
}

void call_answer(struct verbsd *connection, struct call *call, Verbsd__Reply *reply)
{
    call->reply = reply;
    call->result = -reply_errno(reply);
    call->reason = reply->reason;
    if (!call->result && call->expected && reply->body_case != call->expected) {
        call->result = -EPROTO;
        call->reason = "the daemon's reply does not suit the request";
    }
    settle(connection, call);
}

void call_fail(struct verbsd *connection, struct call *call, int error)
{
    call->result = -error;
    call->reason = connection->end_reason;
    settle(connection, call);
}

static int enqueue(struct verbsd *connection, struct call *call, Verbsd__Request *request)
{
    int error = connection_check(connection);

    if (error)
        return error;
    if (call->has_descriptor && fcntl(call->descriptor, F_GETFD) < 0)
        return fail(EBADF, "descriptor %d is not open", call->descriptor);
    call->id = request->id = connection->last_request_id + 1;
    call->position = connection->sent_bytes + frame_queue_length(&connection->output);
    request->has_descriptor = call->has_descriptor;
    error = frame_queue_put(&connection->output, &request->base);
    if (error == -EMSGSIZE)
        return fail(EMSGSIZE, "the request is over the limit of %d bytes", FRAME_MAX_SIZE);
    if (error)
        return fail_no_memory();
    connection->last_request_id++;
    list_append(&connection->unanswered, &call->link);
    if (call->has_descriptor)
        list_append(&connection->attachments, &call->attachment_link);
    return 0;
}

/* For a call that outlives its caller's frame. On success the copy owns what the call did. */
static int enqueue_copy(struct verbsd *connection, const struct call *call,
                        Verbsd__Request *request)
{
    struct call *copy = malloc(sizeof(*copy));
    int error;

    if (!copy)
        return fail_no_memory();
    *copy = *call;
    error = enqueue(connection, copy, request);
    if (error)
        free(copy);
    return error;
}

static int submit(struct verbsd *connection, struct call *call, Verbsd__Request *request)
{
    int error;

    if (connection->uncompleted == MAX_UNCOMPLETED)
        error = fail(EAGAIN, "%d requests wait for verbsd_complete(), which is the limit",
                     MAX_UNCOMPLETED);
    else
        error = enqueue_copy(connection, call, request);
    if (error) {
        release(connection, call);
        return error;
    }
    connection->uncompleted++;
    /* A thread that already waits in verbsd_complete() would not send this one. */
    if (connection->waiters || call->has_descriptor || ++connection->batched == BATCH_SIZE)
        transport_flush(connection);
    return 0;
}

static bool is_done(const void *call)
{
    return ((const struct call *)call)->done;
}

/* Gives 0 once the call is settled, whatever its result. */
static int wait_for(struct verbsd *connection, struct call *call, Verbsd__Request *request)
{
    int timeout_ms = atomic_load_explicit(&connection->timeout_ms, memory_order_relaxed);
    int error = enqueue(connection, call, request);

    if (error) {
        release(connection, call);
        return error;
    }
    stall_wait(connection, is_done, call, deadline_after(timeout_ms));
    if (!call->done) {
        transport_end(connection, ENOTCONN, "did not answer within %d ms", timeout_ms);
        call->result = -ETIMEDOUT;
    }
    return 0;
}

/* Only the interrupted thread itself would hold the lock for this long. */
#define LOCK_PATIENCE_NS (200 * NS_PER_MS)

static _Thread_local volatile bool is_in_call;

int call_run(struct verbsd *connection, struct call *call, Verbsd__Request *request,
             const struct submission *submission)
{
    int result = connection_check_process(connection);

    if (result) {
        release(connection, call);
        return result;
    }
    is_in_call = true;
    connection_lock(connection);
    if (submission) {
        call->mode = CALL_SUBMITTED;
        call->tag = submission->tag;
        result = submit(connection, call, request);
    } else {
        result = wait_for(connection, call, request);
        if (!result)
            result = call_deliver(connection, call);
    }
    connection_unlock(connection);
    is_in_call = false;
    return result;
}

void verbsd_finish_posted(struct verbsd *connection, int timeout_ms)
{
    uint64_t deadline = monotonic_ns() + LOCK_PATIENCE_NS;

    if (is_in_call || connection_check(connection) ||
        pthread_mutex_clocklock(
            &connection->lock, CLOCK_MONOTONIC,
            &(struct timespec){(time_t)(deadline / NS_PER_S), (long)(deadline % NS_PER_S)}) != 0)
        return;
    pthread_mutex_unlock(&connection->lock);
    connection->timeout_ms = timeout_ms;
    call_synchronize(connection);
}

static void keep_reply(struct verbsd *connection, struct call *call)
{
    if (call->result || !call->output)
        return;
    call->value_size = sizeof(call->reply);
    memcpy(call->value, &call->reply, call->value_size);
    call->reply = NULL;
}

int call_for_reply(struct verbsd *connection, Verbsd__Request *request,
                   Verbsd__Reply__BodyCase expected, Verbsd__Reply **reply)
{
    struct call call = {.finish = keep_reply, .expected = expected, .output = reply};

    return call_run(connection, &call, request, NULL);
}

int rpc_call(struct verbsd *connection, Verbsd__Request *request, int descriptor,
             Verbsd__Reply **reply)
{
    struct call call = {.finish = keep_reply,
                        .has_descriptor = descriptor != -1,
                        .descriptor = descriptor,
                        .output = reply};

    return call_run(connection, &call, request, NULL);
}

int call_synchronize(struct verbsd *connection)
{
    Verbsd__Request request = REQUEST(GET_STATUS, get_status, EMPTY());

    return rpc_call(connection, &request, -1, NULL);
}

void call_discard(struct verbsd *connection, uint64_t id, struct object *object)
{
    Verbsd__Destroy destroy = VERBSD__DESTROY__INIT;
    Verbsd__Request request = REQUEST(DESTROY, destroy, &destroy);
    struct call call = {.mode = CALL_DETACHED, .object = object};

    destroy.handle = id;
    if (!connection_has_ended(connection) && !enqueue_copy(connection, &call, &request)) {
        transport_flush(connection);
        return;
    }
    transport_end(connection, ENOTCONN, "was left, since memory ran out");
    object_free(connection, object);
}

static void abandon_list(struct verbsd *connection, struct list *calls)
{
    while (!list_is_empty(calls)) {
        struct call *call = container_of(list_shift(calls), struct call, link);

        release(connection, call);
        free(call);
    }
}

void calls_abandon(struct verbsd *connection)
{
    atomic_store(&connection->ended, true);
    abandon_list(connection, &connection->unanswered);
    abandon_list(connection, &connection->finished);
}

void call_keep_handle(struct verbsd *connection, struct call *call)
{
    if (call->result)
        return;
    call->value[0] = call->reply->created->handle;
    call->value_size = sizeof(call->value[0]);
}
