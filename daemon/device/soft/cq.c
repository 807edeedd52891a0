#include "daemon/device/soft/cq.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define OFFERED_FIELDS                                                                             \
    ((uint64_t)IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |                       \
     IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)

enum arming {
    UNARMED,
    ARMED_FOR_SOLICITED,
    ARMED_FOR_ANY,
};

struct kept_reason {
    struct list link;
    char text[];
};

struct entry {
    struct device_wc completion;
    uint64_t fence; /* as its context had it */
};

struct soft_cq {
    struct device_cq base;
    struct fifo_pool *pool;
    struct fifo completions;     /* of struct entry */
    struct copy_barrier barrier; /* that the first of them waits for */
    uint32_t capacity;
    enum arming arming;
    uint64_t fields;
    bool overrun;
    unsigned polled_reasons; /* the first so many of `reasons` are freed at the next poll */
    struct list reasons;     /* in the order of their completions */
};

static const char reason_lost[] = "the daemon had no memory left to keep the reason";

static struct soft_cq *soft_cq_of(struct device_cq *cq)
{
    return container_of(cq, struct soft_cq, base);
}

static void raise_event(struct soft_cq *queue)
{
    queue->arming = UNARMED;
    queue->base.context->host->cq_event(queue->base.user);
}

static void on_barrier_passed(struct copy_barrier *barrier)
{
    raise_event(container_of(barrier, struct soft_cq, barrier));
}

static int check_capacity(uint32_t cqe, struct error *error)
{
    if (cqe < 1 || cqe > SOFT_MAX_CQE)
        return refuse(error, EINVAL, "a CQ of soft0 has 1 to %d entries, not %u", SOFT_MAX_CQE,
                      cqe);
    return 0;
}

int soft_create_cq(struct device_context *context, const struct device_cq_attr *attr, void *user,
                   struct device_cq **cq, struct error *error)
{
    if (check_capacity(attr->cqe, error) < 0)
        return -EINVAL;
    if (attr->comp_vector >= SOFT_COMP_VECTORS)
        return refuse(error, EINVAL, "comp_vector is %u; soft0 has only completion vector 0",
                      attr->comp_vector);
    if (attr->wc_flags & ~OFFERED_FIELDS)
        return refuse(error, EOPNOTSUPP, "soft0 does not offer the completion fields 0x%" PRIx64,
                      attr->wc_flags & ~OFFERED_FIELDS);
    if (attr->flags & ~IBV_CREATE_CQ_ATTR_SINGLE_THREADED)
        return refuse(error, EOPNOTSUPP, "soft0 does not offer the CQ flags 0x%x",
                      attr->flags & ~IBV_CREATE_CQ_ATTR_SINGLE_THREADED);

    struct soft_cq *queue = soft_object_new(context, SOFT_CQ, sizeof(*queue), error);

    if (!queue)
        return -ENOMEM;
    queue->base = (struct device_cq){.context = context, .user = user};
    queue->pool = &soft_device_of(context)->pool;
    queue->capacity = attr->cqe;
    queue->fields = attr->wc_flags;
    queue->barrier.passed = on_barrier_passed;
    list_init(&queue->reasons);
    *cq = &queue->base;
    return 0;
}

int soft_resize_cq(struct device_cq *cq, uint32_t cqe, struct error *error)
{
    struct soft_cq *queue = soft_cq_of(cq);

    if (check_capacity(cqe, error) < 0)
        return -EINVAL;
    if (cqe < queue->completions.count)
        return refuse(error, EINVAL, "the CQ holds %u completions, so it cannot shrink to %u",
                      queue->completions.count, cqe);
    queue->capacity = cqe;
    return 0;
}

static void free_oldest_reason(struct soft_cq *queue)
{
    free(container_of(list_shift(&queue->reasons), struct kept_reason, link));
}

int soft_destroy_cq(struct device_cq *cq, struct error *error)
{
    struct soft_cq *queue = soft_cq_of(cq);

    while (!list_is_empty(&queue->reasons))
        free_oldest_reason(queue);
    list_remove(&queue->barrier.link);
    fifo_clear(&queue->completions, queue->pool);
    soft_object_free(cq->context, SOFT_CQ, queue);
    return 0;
}

int soft_poll_cq(struct device_cq *cq, unsigned count, struct device_wc *completions)
{
    struct soft_cq *queue = soft_cq_of(cq);

    for (; queue->polled_reasons > 0; queue->polled_reasons--)
        free_oldest_reason(queue);

    count = MIN(count, queue->completions.count);
    for (unsigned i = 0; i < count; i++) {
        const struct entry *first = fifo_first(&queue->completions);

        if (first->fence &&
            copy_barrier_start(&queue->barrier, cq->context->copier->queue, first->fence))
            return (int)i;
        completions[i] = first->completion;
        if (completions[i].reason && completions[i].reason != reason_lost)
            queue->polled_reasons++;
        fifo_pop(&queue->completions, queue->pool, sizeof(*first));
    }
    return (int)count;
}

int soft_req_notify_cq(struct device_cq *cq, bool solicited_only)
{
    struct soft_cq *queue = soft_cq_of(cq);

    if (queue->arming != ARMED_FOR_ANY)
        queue->arming = solicited_only ? ARMED_FOR_SOLICITED : ARMED_FOR_ANY;
    return 0;
}

static const char *keep_reason(struct soft_cq *queue, const char *reason)
{
    size_t size = strlen(reason) + 1;
    struct kept_reason *kept = malloc(sizeof(*kept) + size);

    if (!kept)
        return reason_lost;
    list_append(&queue->reasons, &kept->link);
    return memcpy(kept->text, reason, size);
}

static void report_overrun(struct soft_cq *queue)
{
    struct error reason;

    if (queue->overrun)
        return;
    queue->overrun = true;
    if (queue->completions.count == queue->capacity)
        error_format(&reason, "a completion arrived while all %u entries of the CQ were in use",
                     queue->capacity);
    else
        error_format(&reason, "the daemon had no memory left for a completion");
    soft_raise_event(queue->base.context, IBV_EVENT_CQ_ERR, queue->base.user, reason.text);
}

static uint64_t wallclock_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

bool soft_cq_add(struct device_cq *cq, const struct ibv_wc *wc, bool solicited, const char *reason)
{
    struct soft_cq *queue = soft_cq_of(cq);
    struct entry *added = NULL;

    if (!queue->overrun && queue->completions.count < queue->capacity)
        added = fifo_push(&queue->completions, queue->pool, sizeof(*added));
    if (!added) {
        report_overrun(queue);
        return false;
    }
    /* The program takes back the buffers of a failed request, which a worker may still be at. */
    if (wc->status != IBV_WC_SUCCESS)
        soft_fence_completions(cq->context);
    added->fence = container_of(cq->context, struct soft_context, base)->fence;

    struct device_wc *entry = &added->completion;

    entry->wc = *wc;
    entry->solicited = solicited;
    entry->reason = reason ? keep_reason(queue, reason) : NULL;
    entry->timestamp = queue->fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP ? monotonic_ns() : 0;
    entry->wallclock_ns =
        queue->fields & IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK ? wallclock_ns() : 0;

    if (queue->arming == ARMED_FOR_ANY ||
        (queue->arming == ARMED_FOR_SOLICITED && (solicited || wc->status != IBV_WC_SUCCESS)))
        raise_event(queue);
    return true;
}
