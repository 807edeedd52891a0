#include "daemon/verbs/verbs.h"
#include "proto/names.h"

#include <inttypes.h>

static int reply_destroyed(struct call *call, const uint64_t counts[KIND_COUNT], int result)
{
    static Verbsd__Destroyed destroyed;
    static struct kind_counts field;

    verbsd__destroyed__init(&destroyed);
    destroyed.n_counts = kind_counts_to_message(counts, &field);
    destroyed.counts = field.pointers;
    call_set_reply(call, DESTROYED, destroyed, &destroyed);
    return result;
}

static int finish(struct call *call, int result)
{
    if (result == PENDING)
        return result;
    if (result < 0)
        call->error = call->cascade.error;
    return reply_destroyed(call, call->cascade.counts, result);
}

static void on_cascade_done(struct cascade *cascade, int result)
{
    struct call *call = container_of(cascade, struct call, cascade);

    call->complete(call, finish(call, result));
}

int serve_destroy(struct call *call, const Verbsd__Destroy *request)
{
    static const uint64_t nothing[KIND_COUNT];
    struct object *object, *dependant;
    int result = call_find(call, request->handle, KIND_NONE, &object);

    if (result < 0)
        return result == -ESTALE ? reply_destroyed(call, nothing, 0) : result;
    /* The dependants of an id are requests that the client has not heard of. */
    if (!request->no_cascade || object->class->kind == KIND_CM_ID)
        return finish(call, cascade_start(&call->cascade, object, false, on_cascade_done));

    /* Only the device knows for sure whether a window is still bound to an MR. */
    dependant = object->class->kind == KIND_MR ? NULL : object_first_dependant(object);
    if (dependant)
        return refuse(&call->error, EBUSY, "%s %#" PRIx64 " is still in use by %s %#" PRIx64,
                      kind_label(object->class->kind), object->handle,
                      kind_label(dependant->class->kind), dependant->handle);
    if (object->class->kind == KIND_QP && !list_is_empty(&((struct qp *)object)->groups))
        return refuse(&call->error, EBUSY, "QP %#" PRIx64 " is still attached to a multicast group",
                      object->handle);
    return finish(call, cascade_start_single(&call->cascade, object, on_cascade_done));
}
