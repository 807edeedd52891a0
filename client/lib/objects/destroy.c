/* Destroying objects, and following the daemon's cascade in the mirror. */
#include "client/lib/objects/events.h"
#include "client/lib/objects/queue.h"

#include <poll.h>

/* struct verbsd_destroyed counts by the daemon's numbers. */
#define CHECK_KIND(KIND, ...) static_assert((int)KIND_##KIND == VERBSD_KIND_##KIND, "as verbsd.h");
KINDS(CHECK_KIND)

struct cascade {
    struct verbsd *connection;
    struct list cqs_to_purge;
    /* Uses of windows whose MR went. The library cannot see whether they were still bound. */
    struct list doubtful_windows;
    uint64_t windows_removed;
};

static bool is_window_binding(const struct use *use)
{
    return use->user->kind == KIND_MW && use == &use->user->uses[WINDOW_BINDING];
}

/* For an object without dependants. */
static void remove_leaf(struct cascade *cascade, struct object *object)
{
    object_remove(cascade->connection, object);
    if (object->kind == KIND_QP)
        purge_add(cascade->connection, &cascade->cqs_to_purge, object);
    else if (object->kind == KIND_CQ)
        purge_all(cascade->connection, object);
    else if (object->kind == KIND_MW)
        cascade->windows_removed++;
    object_free(cascade->connection, object);
}

/* Recurses no deeper than there are kinds. */
static void remove_tree(struct cascade *cascade, struct object *root)
{
    while (!list_is_empty(&root->dependants)) {
        struct use *use = container_of(list_shift(&root->dependants), struct use, link);

        if (is_window_binding(use))
            list_append(&cascade->doubtful_windows, &use->link);
        else
            remove_tree(cascade, use->user);
    }
    remove_leaf(cascade, root);
}

static bool is_dead(const struct object *object)
{
    for (int side = 0; object->queues && side < SIDE_COUNT; side++) {
        const struct queue *queue = &object->queues->sides[side];

        if (queue->ring.header && (queue_flags(queue) & RING_DEAD))
            return true;
    }
    return object->events &&
           poll(&(struct pollfd){.fd = object->events->fd, .events = POLLRDHUP}, 1, 0) > 0;
}

/*
 * After a cascade that the device stopped: removes what shows that it is dead. The records of
 * other kinds hold nothing, and go with their owner.
 */
static void remove_dead(struct cascade *cascade, struct object *root)
{
    struct list unvisited = LIST_INITIALIZER(unvisited);

    if (is_dead(root)) {
        remove_tree(cascade, root);
        return;
    }
    /* Any dependant may vanish during the walk, so each is taken from a list that it leaves. */
    while (!list_is_empty(&root->dependants))
        list_append(&unvisited, list_shift(&root->dependants));
    while (!list_is_empty(&unvisited)) {
        struct use *use = container_of(list_shift(&unvisited), struct use, link);

        list_append(&root->dependants, &use->link);
        remove_dead(cascade, use->user);
    }
}

/* If the count does not decide it, the records stay, and the daemon judges their next use. */
static void resolve_windows(struct cascade *cascade, uint64_t windows_destroyed)
{
    uint64_t count = cascade->windows_removed;

    for (struct list *link = cascade->doubtful_windows.next; link != &cascade->doubtful_windows;
         link = link->next)
        count++;
    while (!list_is_empty(&cascade->doubtful_windows)) {
        struct use *use = container_of(list_shift(&cascade->doubtful_windows), struct use, link);

        if (count == windows_destroyed)
            remove_leaf(cascade, use->user);
    }
}

static void follow_cascade(struct verbsd *connection, uint64_t id, bool is_whole,
                           uint64_t windows_destroyed)
{
    struct object *root = table_find(&connection->table, id);
    struct cascade cascade = {.connection = connection};

    if (!root)
        return;
    list_init(&cascade.cqs_to_purge);
    list_init(&cascade.doubtful_windows);
    if (is_whole)
        remove_tree(&cascade, root);
    else
        remove_dead(&cascade, root);
    resolve_windows(&cascade, windows_destroyed);
    purge_run(connection, &cascade.cqs_to_purge);
}

/* With the daemon gone, a destroy still frees this side. */
static void destroy_alone(struct verbsd *connection, uint64_t id, unsigned flags)
{
    struct object *root = table_find(&connection->table, id);

    if (root && (!(flags & VERBSD_NO_CASCADE) || list_is_empty(&root->dependants)))
        follow_cascade(connection, id, true, 0);
}

static void finish_destroy(struct verbsd *connection, struct call *call)
{
    struct verbsd_destroyed destroyed = {0};
    int total = 0;

    if (!call->reply)
        return;
    if (call->reply->body_case == VERBSD__REPLY__BODY_DESTROYED) {
        for (size_t index = 0; index < call->reply->destroyed->n_counts; index++) {
            const Verbsd__KindCount *count = call->reply->destroyed->counts[index];

            if ((unsigned)count->kind < ARRAY_SIZE(destroyed.count))
                destroyed.count[count->kind] = count->count;
            total += (int)count->count;
        }
    }
    if (!call->result || total)
        follow_cascade(connection, call->target, !call->result, destroyed.count[KIND_MW]);
    if (!call->result)
        call->result = total;
    /* Only a blocking call has an output, and it is wanted after a failure too. */
    if (call->output)
        memcpy(call->output, &destroyed, sizeof(destroyed));
}

static int destroy(struct verbsd *connection, uint64_t id, unsigned flags,
                   struct verbsd_destroyed *destroyed, const struct submission *submission)
{
    Verbsd__Request *request =
        REQUEST_WITH(DESTROY, destroy, .handle = id, .no_cascade = flags & VERBSD_NO_CASCADE);
    struct call call = {.finish = finish_destroy, .target = id, .output = destroyed};
    int result;

    if (destroyed)
        memset(destroyed, 0, sizeof(*destroyed));
    if (flags & ~VERBSD_NO_CASCADE)
        return fail(EINVAL, "destroy flags %#x are unknown", flags & ~VERBSD_NO_CASCADE);
    /* Results come in the order of their requests, so even a submission of nothing needs one. */
    if (!id && submission)
        return call_run(connection, &(struct call){0}, REQUEST(GET_STATUS, get_status, EMPTY()),
                        submission);
    if (!id)
        return 0;
    result = call_run(connection, &call, request, submission);
    if (result == -ENOTCONN || result == -ETIMEDOUT) {
        connection_lock(connection);
        if (connection_has_ended(connection))
            destroy_alone(connection, id, flags);
        connection_unlock(connection);
    }
    return result;
}

int verbsd_destroy(struct verbsd *connection, uint64_t id, unsigned flags,
                   struct verbsd_destroyed *destroyed)
{
    uint64_t channel = cm_channel_of(connection, id);
    int result = destroy(connection, id, flags, destroyed, NULL);

    if (result > 0)
        cm_channel_refresh(connection, channel);
    return result;
}

int verbsd_submit_destroy(struct verbsd *connection, uint64_t id, unsigned flags, void *tag)
{
    return destroy(connection, id, flags, NULL, &(struct submission){tag});
}
