/* Completion queues and their channels. */
#include "client/lib/objects/arena.h"
#include "client/lib/objects/events.h"
#include "client/lib/objects/queue.h"
#include "client/lib/verbs/verbs.h"

int verbsd_create_channel(struct verbsd *connection, verbsd_context context,
                          verbsd_channel *channel)
{
    Verbsd__Request *request = REQUEST(CREATE_CHANNEL, create_channel, TARGET(context.id));
    struct call call = {.object = object_new(KIND_CHANNEL, 1), .output = channel};

    object_use(call.object, context.id);
    return event_source_create(connection, &call, request, NULL);
}

/* Makes `call->object` a CQ with a ring. */
static int prepare_cq(struct verbsd *connection, struct call *call, uint64_t relative, uint32_t cqe,
                      Verbsd__Ring *ring)
{
    int error;

    if (!cqe || cqe > RING_MAX_CQ_DEPTH)
        return fail(EINVAL, "cqe is %u; a CQ holds 1 to %u completions", cqe, RING_MAX_CQ_DEPTH);
    error = queue_check_depth(connection, relative, KIND_CQ, "cqe", cqe,
                              sizeof(struct ring_completion));
    if (error)
        return error;
    call->object = object_new(KIND_CQ, 2);
    if (!call->object)
        return fail_no_memory();
    error =
        queue_init(connection, cq_queue(call->object), cqe, sizeof(struct ring_completion), ring);
    return error ? object_abort(connection, call->object, error) : 0;
}

static int create_cq(struct verbsd *connection, verbsd_context context, uint32_t cqe,
                     const struct verbsd_cq_attr *attr, verbsd_cq *cq,
                     const struct submission *submission)
{
    static const struct verbsd_cq_attr plain;
    Verbsd__CreateCq message = VERBSD__CREATE_CQ__INIT;
    Verbsd__Request *request = REQUEST(CREATE_CQ, create_cq, &message);
    struct call call = {.output = cq};
    Verbsd__Ring ring;
    int error;

    attr = attr ? attr : &plain;
    error = sized_check(attr, sizeof(*attr), "struct verbsd_cq_attr")
                ?: prepare_cq(connection, &call, context.id, cqe, &ring);
    if (error)
        return error;
    message.context = context.id;
    message.cqe = cqe;
    message.channel = attr->channel.id;
    message.comp_vector = attr->comp_vector;
    message.wc_flags = attr->wc_flags;
    message.flags = attr->flags;
    message.ring = &ring;
    call.object->queues->cq.has_channel = attr->channel.id;
    object_use(call.object, context.id);
    object_use(call.object, attr->channel.id);
    return object_create(connection, &call, request, submission);
}

int verbsd_create_cq(struct verbsd *connection, verbsd_context context, uint32_t cqe,
                     const struct verbsd_cq_attr *attr, verbsd_cq *cq)
{
    return create_cq(connection, context, cqe, attr, cq, NULL);
}

int verbsd_submit_create_cq(struct verbsd *connection, verbsd_context context, uint32_t cqe,
                            const struct verbsd_cq_attr *attr, verbsd_cq *cq, void *tag)
{
    return create_cq(connection, context, cqe, attr, cq, &(struct submission){tag});
}

/* Swaps the CQ's ring with that of `call->object`, a stand-in that is freed with the call. */
static void finish_resize(struct verbsd *connection, struct call *call)
{
    struct slot *slot = table_lock(&connection->table, call->target, KIND_CQ, SIDE_COMPLETIONS);
    struct queue *current, *other = cq_queue(call->object);

    if (!slot)
        return;
    current = cq_queue(slot->object);
    if (!call->result) {
        struct queue old = *current;

        ring_move(&other->ring, &old.ring, old.index, call->reply->resized->tail);
        other->index = old.index;
        /* A purge may have moved it since the request was made. */
        atomic_store_explicit(&other->ring.header->head, other->index, memory_order_release);
        *current = *other;
        *other = old;
    }
    slot->object->queues->cq.resizing = false;
    cq_unlock(slot);
}

int verbsd_resize_cq(struct verbsd *connection, verbsd_cq cq, uint32_t cqe)
{
    Verbsd__Ring ring;
    Verbsd__Request *request =
        REQUEST_WITH(RESIZE_CQ, resize_cq, .cq = cq.id, .cqe = cqe, .ring = &ring);
    struct call call = {
        .finish = finish_resize, .expected = VERBSD__REPLY__BODY_RESIZED, .target = cq.id};
    struct slot *slot;
    int error = prepare_cq(connection, &call, cq.id, cqe, &ring);

    if (error)
        return error;
    slot = cq_lock(connection, cq);
    if (!slot)
        return object_abort(connection, call.object, object_fault(connection, cq.id, KIND_CQ));
    slot->object->queues->cq.resizing = true;
    atomic_store_explicit(&cq_queue(call.object)->ring.header->head, cq_queue(slot->object)->index,
                          memory_order_relaxed);
    cq_unlock(slot);

    error = call_run(connection, &call, request, NULL);
    if (!call.done && (slot = table_lock(&connection->table, cq.id, KIND_CQ, SIDE_COMPLETIONS))) {
        slot->object->queues->cq.resizing = false;
        cq_unlock(slot);
    }
    return error;
}

struct cq_event {
    verbsd_cq cq;
    void *user_data;
};

static bool take_cq_event(struct verbsd *connection, const Verbsd__Event *event, void *result)
{
    struct object *cq = event->body_case == VERBSD__EVENT__BODY_CQ
                            ? table_find(&connection->table, event->cq)
                            : NULL;

    if (!cq || cq->kind != KIND_CQ)
        return false;
    cq->queues->cq.unacknowledged++;
    *(struct cq_event *)result = (struct cq_event){{cq->id}, cq->user_data};
    return true;
}

int verbsd_get_cq_event(struct verbsd *connection, verbsd_channel channel, int timeout_ms,
                        verbsd_cq *cq, void **user_data)
{
    struct cq_event event;
    int error = event_next(connection, channel.id, KIND_CHANNEL, timeout_ms, take_cq_event, &event);

    if (error)
        return error;
    *cq = event.cq;
    if (user_data)
        *user_data = event.user_data;
    return 0;
}

int verbsd_ack_cq_events(struct verbsd *connection, verbsd_cq cq, unsigned count)
{
    struct object *object;
    int error = object_lock(connection, cq.id, KIND_CQ, &object);

    if (error)
        return error;
    if (count > object->queues->cq.unacknowledged)
        error = fail(EINVAL, "%u events are acknowledged, but only %u are outstanding", count,
                     object->queues->cq.unacknowledged);
    else
        object->queues->cq.unacknowledged -= count;
    connection_unlock(connection);
    return error;
}
