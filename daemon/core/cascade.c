#include "daemon/core/cascade.h"

#include "daemon/core/activity.h"

#include <string.h>

static int advance(struct cascade *cascade);

/* Only what the daemon wrongly took for dependants can be left here; see struct mw. */
static void drop_dependants(struct object *object)
{
    struct object *dependant;

    while ((dependant = object_first_dependant(object)))
        for (uint32_t i = 0; i < dependant->use_count; i++)
            if (dependant->uses[i].to == object)
                object_use(dependant, i, NULL);
}

static void free_destroyed(struct cascade *cascade, struct object *object)
{
    cascade->counts[object->class->kind]++;
    activity_destroyed(object);
    drop_dependants(object);
    object_free(object);
}

static void free_leftovers(struct cascade *cascade, struct context *context)
{
    while (!list_is_empty(&context->leftovers))
        free_destroyed(cascade,
                       container_of(list_shift(&context->leftovers), struct object, owner.link));
}

static void mark_holding_up(struct object *object)
{
    /* A context takes its leftovers with it, and the device knows nothing of buffers or channels.
     */
    if (object && object->class->destroy && object->class->kind != KIND_CONTEXT)
        object->holds_up_leftover = true;
}

/* It stays on the device until its context closes, and so must all that it depends on. */
static void set_aside(struct object *object)
{
    mark_holding_up(object->owner.to);
    for (uint32_t i = 0; i < object->use_count; i++)
        mark_holding_up(object->uses[i].to);
    if (object->class->abandon)
        object->class->abandon(object);
    object_unlink(object);
    list_append(&object->context->leftovers, &object->owner.link);
}

/* Deals with the device's answer about the current object. */
static int finish_current(struct cascade *cascade, int result)
{
    struct object *object = cascade->current;

    cascade->current = NULL;
    if (object->class->after_destroy)
        object->class->after_destroy(object, result);
    if (result < 0 && !cascade->forced) {
        object->visible = true;
        return result;
    }
    if (object == cascade->root)
        cascade->root = NULL;
    if (result < 0) {
        activity_warn(object->client, object, cascade->error.text);
        set_aside(object);
        return 0;
    }
    if (object->class->kind == KIND_CONTEXT)
        free_leftovers(cascade, object->context);
    free_destroyed(cascade, object);
    return 0;
}

static void resume(struct cascade *cascade, int result)
{
    if (result == 0)
        result = advance(cascade);
    if (result != PENDING)
        cascade->done(cascade, result);
}

static void destroy_current(struct job *job)
{
    struct cascade *cascade = container_of(job, struct cascade, job.base);
    struct object *object = cascade->current;

    cascade->job_result =
        object->class->destroy ? object->class->destroy(object, &cascade->error) : 0;
}

static void on_destroyed(struct job *job)
{
    struct cascade *cascade = container_of(job, struct cascade, job.base);

    resume(cascade, finish_current(cascade, cascade->job_result));
}

static void on_turn(struct task *task)
{
    resume(container_of(task, struct cascade, task), 0);
}

static void stop(struct object *object)
{
    if (object->class->stop)
        object->class->stop(object);
    object->visible = false;
}

static void stop_before_pause(struct job *job)
{
    stop(container_of(job, struct cascade, job.base)->current);
}

static bool destroy_blocks(const struct object *object)
{
    if (object->class->destroy_blocks)
        return object->class->destroy_blocks(object);
    return object->class->destroy && object->context && object->context->device->blocks;
}

static int destroy_one(struct cascade *cascade, struct object *object)
{
    stop(object);
    if (object->holds_up_leftover) {
        set_aside(object);
        return 0;
    }
    cascade->current = object;
    if (!destroy_blocks(object)) {
        destroy_current(&cascade->job.base);
        return finish_current(cascade, cascade->job_result);
    }
    if (!object->context || object->class->destroy_is_slow)
        job_queue_submit(&object->client->account->jobs, &cascade->job.base);
    else
        context_submit(object->context, &cascade->job, false);
    return PENDING;
}

static int advance(struct cascade *cascade)
{
    uint64_t deadline = monotonic_ns() + TASK_SLICE_NS;

    while (cascade->root) {
        struct object *leaf = cascade->root, *dependant;
        int result;

        while ((dependant = object_first_dependant(leaf)))
            leaf = dependant;
        if (leaf == leaf->client->root)
            break;
        result = destroy_one(cascade, leaf);
        if (result != 0)
            return result;
        if (cascade->root && monotonic_ns() >= deadline) {
            task_schedule(&cascade->task);
            return PENDING;
        }
    }
    return 0;
}

static void prepare(struct cascade *cascade, struct object *root, bool forced,
                    void (*done)(struct cascade *cascade, int result))
{
    memset(cascade->counts, 0, sizeof(cascade->counts));
    cascade->root = root;
    cascade->forced = forced;
    cascade->done = done;
    cascade->task.run = on_turn;
    cascade->job = (struct context_job){.base = {.work = destroy_current, .done = on_destroyed},
                                        .begin = stop_before_pause};
}

int cascade_start(struct cascade *cascade, struct object *root, bool forced,
                  void (*done)(struct cascade *cascade, int result))
{
    prepare(cascade, root, forced, done);
    return advance(cascade);
}

int cascade_start_single(struct cascade *cascade, struct object *object,
                         void (*done)(struct cascade *cascade, int result))
{
    prepare(cascade, object, false, done);
    return destroy_one(cascade, object);
}
