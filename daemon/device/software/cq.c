#include "daemon/device/software/cq.h"

#include <stdlib.h>
#include <string.h>

struct soft_cq {
    struct device_cq base;
    uint64_t fields;
};

/* A completion for the CQ `user`, or an event about the QP `user`. */
struct held {
    struct list link;
    uint64_t fence;
    void *user;
    bool is_event;
    enum ibv_event_type event;
    struct device_wc completion;
    char reason[];
};

static int check_capacity(const struct device *device, uint32_t cqe, struct error *error)
{
    if (cqe < 1 || cqe > SOFT_MAX_CQE)
        return refuse(error, EINVAL, "a CQ of %s has 1 to %d entries, not %u", device->name,
                      SOFT_MAX_CQE, cqe);
    return 0;
}

int soft_create_cq(struct device_context *context, const struct device_cq_attr *attr, void *user,
                   struct device_cq **cq, struct error *error)
{
    if (check_capacity(context->device, attr->cqe, error) < 0)
        return -EINVAL;
    if (attr->comp_vector != 0)
        return refuse(error, EINVAL, "comp_vector is %u; %s has only completion vector 0",
                      attr->comp_vector, context->device->name);

    struct soft_cq *queue = soft_object_new(context, KIND_CQ, sizeof(*queue), error);

    if (!queue)
        return -ENOMEM;
    *queue = (struct soft_cq){{.context = context, .user = user}, attr->wc_flags};
    *cq = &queue->base;
    return 0;
}

int soft_resize_cq(struct device_cq *cq, uint32_t cqe, struct error *error)
{
    return check_capacity(cq->context->device, cqe, error);
}

int soft_destroy_cq(struct device_cq *cq, struct error *error)
{
    soft_drop_held(cq->context, cq->user);
    soft_object_free(cq->context, KIND_CQ, cq);
    return 0;
}

static void release_held(struct copy_barrier *barrier)
{
    struct soft_context *context = container_of(barrier, struct soft_context, barrier);

    while (!list_is_empty(&context->held)) {
        struct held *held = list_first(&context->held, struct held, link);

        if (copy_barrier_start(barrier, context->base.copier->queue, held->fence))
            return;
        list_shift(&context->held);
        /* If it overruns the CQ, the QP's next completion fails the QP. */
        if (held->is_event)
            soft_raise_event(&context->base, held->event, held->user, NULL);
        else
            context->base.host->complete(held->user, &held->completion);
        free(held);
    }
}

/* NULL if there is no need, or no memory: then early is better than never. */
static struct held *hold(struct soft_context *context, void *user, const char *reason)
{
    size_t size = reason ? strlen(reason) + 1 : 0;
    struct held *held;

    if (list_is_empty(&context->held) &&
        (!context->fence || context->fence <= context->base.copier->queue->finished))
        return NULL;
    held = calloc(1, sizeof(*held) + size);
    if (!held)
        return NULL;
    held->fence = context->fence;
    held->user = user;
    memcpy(held->reason, reason ?: "", size);
    context->barrier.passed = release_held;
    if (list_is_empty(&context->held))
        copy_barrier_start(&context->barrier, context->base.copier->queue, held->fence);
    list_append(&context->held, &held->link);
    return held;
}

void soft_drop_held(struct device_context *context, const void *user)
{
    struct soft_context *own = soft_context_of(context);

    list_for_each_safe (held, &own->held, struct held, link) {
        if (user && held->user != user)
            continue;
        list_remove(&held->link);
        free(held);
    }
    if (list_is_empty(&own->held))
        list_remove(&own->barrier.link);
}

void soft_raise_event_in_order(struct device_context *context, enum ibv_event_type type, void *user)
{
    struct held *held = hold(soft_context_of(context), user, NULL);

    if (!held) {
        soft_raise_event(context, type, user, NULL);
        return;
    }
    held->is_event = true;
    held->event = type;
}

static uint64_t wallclock_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

bool soft_cq_add(struct device_cq *cq, struct device_wc *completion)
{
    uint64_t fields = container_of(cq, struct soft_cq, base)->fields;
    struct held *held;

    if (fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP)
        completion->timestamp = monotonic_ns();
    if (fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)
        completion->wallclock_ns = wallclock_ns();
    /* The program takes back the buffers of a failed request. */
    if (completion->wc.status != IBV_WC_SUCCESS)
        soft_fence_completions(cq->context);
    held = hold(soft_context_of(cq->context), cq->user, completion->reason);
    if (!held)
        return cq->context->host->complete(cq->user, completion);
    held->completion = *completion;
    held->completion.reason = completion->reason ? held->reason : NULL;
    return true;
}
