#include "client/lib/objects/object.h"

#include "client/lib/objects/arena.h"
#include "proto/names.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct object *object_new(enum kind kind, uint32_t max_uses)
{
    struct object *object = malloc(sizeof(*object) + max_uses * sizeof(struct use));

    if (!object)
        return NULL;
    *object = (struct object){.kind = kind};
    list_init(&object->dependants);
    if (kind == KIND_QP || kind == KIND_SRQ || kind == KIND_CQ) {
        object->queues = calloc(1, sizeof(*object->queues));
        if (!object->queues) {
            free(object);
            return NULL;
        }
    }
    return object;
}

void object_use(struct object *object, uint64_t id)
{
    if (object && id)
        object->uses[object->use_count++] = (struct use){.user = object, .id = id};
}

void event_source_put(void *held)
{
    struct event_source *source = held;

    if (atomic_fetch_sub(&source->holders, 1) > 1)
        return;
    close(source->fd);
    free(source);
}

/* Wakes the waiting threads, and drops the object's hold. */
static void event_source_close(struct verbsd *connection, struct event_source *source)
{
    /* A child shares the socket with its parent, and has none of the threads that hold it. */
    if (process_socket_is_inherited(&connection->socket))
        source->holders = 1;
    else
        shutdown(source->fd, SHUT_RDWR);
    event_source_put(source);
}

void object_free(struct verbsd *connection, struct object *object)
{
    if (!object)
        return;
    if (object->queues) {
        for (int side = 0; side < SIDE_COUNT; side++)
            arena_release(connection, object->queues->sides[side].block);
        free(object->queues);
    }
    if (object->events)
        event_source_close(connection, object->events);
    free(object);
}

int object_abort(struct verbsd *connection, struct object *object, int error)
{
    bool inherited = process_socket_is_inherited(&connection->socket);

    if (!inherited)
        connection_lock(connection);
    object_free(connection, object);
    if (!inherited)
        connection_unlock(connection);
    return error;
}

void object_link(struct verbsd *connection, struct use *use)
{
    struct object *used = table_find(&connection->table, use->id);

    if (!used)
        return;
    list_append(&used->dependants, &use->link);
    if (used->context_id)
        use->user->context_id = used->context_id;
}

/* Writes the struct that verbsd.h has for the object's kind. */
static void make_public_handle(struct call *call, const struct object *object,
                               const Verbsd__Created *created)
{
    union {
        uint64_t id;
        verbsd_channel with_descriptor;
        verbsd_buffer buffer;
        verbsd_mr mr;
        verbsd_mw mw;
        verbsd_qp with_number;
    } handle;

    static_assert(sizeof(handle) == sizeof(call->value), "every handle fits");
    memset(&handle, 0, sizeof(handle));
    handle.id = object->id;
    call->value_size = sizeof(handle.id);
    if (object->events) {
        handle.with_descriptor.fd = object->events->fd;
        call->value_size = sizeof(handle.with_descriptor);
    } else if (object->kind == KIND_BUFFER) {
        call->value_size = sizeof(handle.buffer);
    } else if (object->kind == KIND_MR) {
        handle.mr.lkey = created->lkey;
        handle.mr.rkey = created->rkey;
        call->value_size = sizeof(handle.mr);
    } else if (object->kind == KIND_MW) {
        handle.mw.rkey = created->rkey;
        call->value_size = sizeof(handle.mw);
    } else if (object->kind == KIND_QP || object->kind == KIND_SRQ) {
        handle.with_number.qp_num = created->number;
        call->value_size = sizeof(handle.with_number);
    }
    memcpy(call->value, &handle, sizeof(handle));
}

void object_remove(struct verbsd *connection, struct object *object)
{
    table_remove(&connection->table, object);
    for (uint32_t index = 0; index < object->use_count; index++)
        list_remove(&object->uses[index].link);
}

/* A window that went unnoticed with its MR holds nothing, so it need not be kept as displaced. */
static void drop_unnoticed_window(struct verbsd *connection, uint64_t new_id)
{
    struct slot *slot = table_slot(&connection->table, new_id);
    struct object *window = slot ? slot->object : NULL;

    if (window && window->kind == KIND_MW) {
        object_remove(connection, window);
        object_free(connection, window);
    }
}

bool object_enter(struct verbsd *connection, struct call *call, uint64_t id)
{
    struct object *object = call->object;

    call->object = NULL;
    object->id = id;
    drop_unnoticed_window(connection, id);
    if (!table_insert(&connection->table, object)) {
        call->result = -ENOMEM;
        call->reason = "out of memory";
        call_discard(connection, id, object);
        return false;
    }
    for (uint32_t index = 0; index < object->use_count; index++)
        object_link(connection, &object->uses[index]);
    return true;
}

static void finish_create(struct verbsd *connection, struct call *call)
{
    struct object *object = call->object;

    if (call->result)
        return;
    if (object->kind == KIND_CONTEXT)
        object->context_id = call->reply->created->handle;
    if (object->kind == KIND_QP)
        object->queues->qp.number = call->reply->created->number;
    if (object_enter(connection, call, call->reply->created->handle))
        make_public_handle(call, object, call->reply->created);
}

int object_create(struct verbsd *connection, struct call *call, Verbsd__Request *request,
                  const struct submission *submission)
{
    if (!call->object) {
        call_detach(call);
        return fail_no_memory();
    }
    call->finish = finish_create;
    call->expected = VERBSD__REPLY__BODY_CREATED;
    return call_run(connection, call, request, submission);
}

int object_create_under(struct verbsd *connection, enum kind kind, uint64_t owner,
                        Verbsd__Request *request, void *handle, const struct submission *submission)
{
    struct call call = {.object = object_new(kind, 1), .output = handle};

    object_use(call.object, owner);
    return object_create(connection, &call, request, submission);
}

/* Needs the lock. */
static int find(struct verbsd *connection, uint64_t id, enum kind kind, struct object **object)
{
    const char *label = kind ? kind_label(kind) : "object";
    unsigned actual = handle_kind(id);

    if (!id)
        return fail(EINVAL, "no %s was given", label);
    if (actual && actual < KIND_COUNT) {
        if (kind && actual != kind)
            return fail(EINVAL, "handle %#" PRIx64 " is of kind %s, not %s", id, kind_label(actual),
                        label);
        *object = table_find(&connection->table, id);
        if (*object)
            return 0;
        if (table_remembers(&connection->table, id))
            return fail(ESTALE, "%s %#" PRIx64 " was destroyed", kind_label(actual), id);
    }
    return fail(EINVAL, "%#" PRIx64 " is no %s of this connection", id, label);
}

int object_lock(struct verbsd *connection, uint64_t id, enum kind kind, struct object **object)
{
    int error = connection_check(connection);

    if (error)
        return error;
    connection_lock(connection);
    error = find(connection, id, kind, object);
    if (error)
        connection_unlock(connection);
    return error;
}

int object_context(struct verbsd *connection, uint64_t id, enum kind kind, verbsd_context *context)
{
    struct object *object;
    int error = object_lock(connection, id, kind, &object);

    if (error)
        return error;
    *context = (verbsd_context){.id = object->context_id};
    connection_unlock(connection);
    return 0;
}

int object_fault(struct verbsd *connection, uint64_t id, enum kind kind)
{
    verbsd_context unused;

    /* The reply to a destroy may be on its way, or the daemon's reason for closing. */
    return object_context(connection, id, kind, &unused) ?: call_synchronize(connection) ?: object_context(connection, id, kind, &unused) ?: fail(ENODEV, "%s %#" PRIx64 " went with its device", kind_label(kind), id);
}

int verbsd_set_user_data(struct verbsd *connection, uint64_t id, void *user_data)
{
    struct object *object;
    int error = object_lock(connection, id, KIND_NONE, &object);

    if (error)
        return error;
    object->user_data = user_data;
    connection_unlock(connection);
    return 0;
}

int verbsd_get_user_data(struct verbsd *connection, uint64_t id, void **user_data)
{
    struct object *object;
    int error = object_lock(connection, id, KIND_NONE, &object);

    if (error)
        return error;
    *user_data = object->user_data;
    connection_unlock(connection);
    return 0;
}
