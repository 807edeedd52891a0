#include "daemon/verbs/call.h"
#include "daemon/core/activity.h"
#include "proto/frame.h"

static void on_begin(struct job *job)
{
    struct call *call = container_of(job, struct call, job.base);

    call->work_result = call->begin ? call->begin(call) : 0;
}

static void on_work(struct job *job)
{
    struct call *call = container_of(job, struct call, job.base);

    if (call->work_result == 0)
        call->work_result = call->work(call);
}

static void on_done(struct job *job)
{
    struct call *call = container_of(job, struct call, job.base);
    int result = call->finish(call, call->work_result);

    if (result != PENDING)
        call->complete(call, result);
}

static struct context_job *make_job(struct call *call, call_work *begin, call_work *work,
                                    call_finish *finish)
{
    call->begin = begin;
    call->work = work;
    call->finish = finish;
    call->work_result = 0;
    call->job = (struct context_job){.base = {.work = on_work, .done = on_done}, .begin = on_begin};
    return &call->job;
}

int call_run(struct call *call, bool blocks, call_work *work, call_finish *finish)
{
    if (!blocks)
        return finish(call, work(call));
    job_queue_submit(&call->client->account->jobs, &make_job(call, NULL, work, finish)->base);
    return PENDING;
}

int call_run_paused(struct call *call, struct context *context, call_work *begin, call_work *work,
                    call_finish *finish)
{
    if (!context->device->blocks) {
        int result = begin ? begin(call) : 0;

        return finish(call, result < 0 ? result : work(call));
    }
    context_submit(context, make_job(call, begin, work, finish), false);
    return PENDING;
}

int call_finish_plainly(struct call *call, int result)
{
    return result;
}

int call_find(struct call *call, uint64_t handle, enum kind kind, void *result)
{
    return object_find(call->client, handle, kind, result, &call->error);
}

int call_created(struct call *call, struct object *object, int result)
{
    static Verbsd__Created created;

    if (result < 0) {
        object_free(object);
        return result;
    }
    object_publish(object);
    verbsd__created__init(&created);
    created.handle = object->handle;
    call_set_reply(call, CREATED, created, &created);
    return 0;
}

int call_finish_creation(struct call *call, int result)
{
    return call_created(call, call->subject, result);
}

size_t kind_counts_to_message(const uint64_t counts[KIND_COUNT], struct kind_counts *field)
{
    size_t used = 0;

    for (unsigned kind = 0; kind < KIND_COUNT; kind++) {
        Verbsd__KindCount *count = &field->counts[used];

        if (!counts[kind])
            continue;
        verbsd__kind_count__init(count);
        count->kind = (Verbsd__Kind)kind;
        count->count = counts[kind];
        field->pointers[used++] = count;
    }
    return used;
}

bool send_event(struct event_stream *stream, const Verbsd__Event *event)
{
    uint8_t data[PROTOCOL_MAX_EVENT_SIZE];

    return verbsd__event__get_packed_size(event) <= sizeof(data) &&
           event_stream_send(stream, data, verbsd__event__pack(event, data));
}
