#include "daemon/datapath/engine.h"

#include "daemon/core/devices.h"
#include "daemon/datapath/completion.h"
#include "daemon/datapath/failure.h"
#include "daemon/datapath/heat.h"
#include "daemon/datapath/lane.h"
#include "daemon/datapath/wait_policy.h"
#include "daemon/datapath/work_queue.h"

/*
 * Rounds go on for a turn before the loop looks at its sockets. Where that look is slow, or finds
 * work of its own, the turn grows to keep it a small share of the time.
 */
#define SHORTEST_TURN_NS (25 * NS_PER_US)
#define LONGEST_TURN_NS TASK_SLICE_NS
#define TURN_PER_LOOK 20
#define LANES_PER_ROUND 16
#define CQS_PER_ROUND 64
#define CATCH_UP_ROUNDS 4

static uv_prepare_t before_poll;
static uv_idle_t keep_awake;
static uv_timer_t device_timer;
static struct list qps_with_held_events = LIST_INITIALIZER(qps_with_held_events);
static uint64_t timer_deadline_ns;
static uint64_t interrupted_ns; /* when the last turn ended with work left, or 0 */

/* Moves the first link to the back, and gives it. */
static struct list *rotate(struct list *head)
{
    struct list *link = list_shift(head);

    list_append(head, link);
    return link;
}

static void serve_lanes(uint64_t linger_ns)
{
    const struct list *last = hot_lanes.previous, *link = NULL;

    for (int i = 0; i < LANES_PER_ROUND && link != last && !list_is_empty(&hot_lanes); i++) {
        link = rotate(&hot_lanes);
        lane_serve(container_of(link, struct lane, hot_link), linger_ns);
    }
}

static void serve_cqs(uint64_t linger_ns)
{
    const struct list *last = hot_cqs.previous, *link = NULL;

    for (int i = 0; i < CQS_PER_ROUND && link != last && !list_is_empty(&hot_cqs); i++) {
        link = rotate(&hot_cqs);
        cq_serve(container_of(link, struct cq, hot_link), linger_ns);
    }
}

/* A program takes these to mean that the queue's completions are in its CQ, so those go first. */
static bool marks_end_of_work(const struct object *object, enum ibv_event_type type)
{
    /* A QP that its device would not destroy has no owner, and may have outlived its CQs. */
    return object->class->kind == KIND_QP && object->owner.to &&
           (type == IBV_EVENT_SQ_DRAINED || type == IBV_EVENT_QP_LAST_WQE_REACHED);
}

static void hold_event(struct qp *qp, enum ibv_event_type type)
{
    if (type == IBV_EVENT_SQ_DRAINED)
        qp->held.drained = true;
    else
        qp->held.last_wqe = true;
    if (!list_is_linked(&qp->held.link))
        list_append(&qps_with_held_events, &qp->held.link);
}

static void send_held_event(struct qp *qp, bool *is_held, struct cq *cq, enum ibv_event_type type)
{
    if (!*is_held)
        return;
    *is_held = false;
    if (cq)
        cq_catch_up(cq);
    context_send_event(&qp->object, type, 0, NULL);
}

static void send_held_events(void)
{
    while (!list_is_empty(&qps_with_held_events)) {
        struct qp *qp = container_of(list_shift(&qps_with_held_events), struct qp, held.link);

        send_held_event(qp, &qp->held.drained, qp->send.cq, IBV_EVENT_SQ_DRAINED);
        send_held_event(qp, &qp->held.last_wqe, qp->recv_cq, IBV_EVENT_QP_LAST_WQE_REACHED);
    }
}

/* True if there is more to do, or to poll for. */
static bool run_round(uint64_t *deadline_ns)
{
    uint64_t linger_ns = wait_policy_begin_round();
    bool had_cqs;
    enum device_progress progress;

    serve_lanes(linger_ns);
    progress = devices_progress(round_ns, deadline_ns);
    send_held_events();
    had_cqs = !list_is_empty(&hot_cqs);
    serve_cqs(linger_ns);
    wait_policy_end_round(progress == DEVICE_IDLE);
    /* A completion can make work for a device, as an overrun does, so the device looks last. */
    return progress == DEVICE_BUSY || had_cqs || !list_is_empty(&hot_lanes);
}

static void wake_up(uv_idle_t *handle)
{
}

static void on_timer(uv_timer_t *handle)
{
    /* Timers run before the loop works out how long to sleep, and so does on_prepare(). */
}

static void set_timer(uint64_t deadline_ns)
{
    if (deadline_ns == UINT64_MAX) {
        uv_timer_stop(&device_timer);
    } else if (deadline_ns != timer_deadline_ns || !uv_is_active((uv_handle_t *)&device_timer)) {
        uv_update_time(uv_default_loop());
        uv_timer_start(&device_timer, on_timer,
                       (deadline_ns - MIN(deadline_ns, round_ns)) / NS_PER_MS + 1, 0);
    }
    timer_deadline_ns = deadline_ns;
}

static uint64_t turn_length_ns(void)
{
    uint64_t look_ns = interrupted_ns ? round_ns - interrupted_ns : 0;

    return MIN(MAX(look_ns * TURN_PER_LOOK, SHORTEST_TURN_NS), LONGEST_TURN_NS);
}

static void on_prepare(uv_prepare_t *handle)
{
    uint64_t turn_end_ns, deadline_ns;

    round_ns = monotonic_ns();
    turn_end_ns = round_ns + turn_length_ns();
    while (run_round(&deadline_ns)) {
        round_ns = monotonic_ns();
        if (round_ns >= turn_end_ns) {
            interrupted_ns = round_ns;
            uv_idle_start(&keep_awake, wake_up);
            return;
        }
    }
    interrupted_ns = 0;
    uv_idle_stop(&keep_awake);
    set_timer(deadline_ns);
}

void engine_catch_up(void)
{
    uint64_t deadline_ns;

    for (int i = 0; i < CATCH_UP_ROUNDS; i++) {
        round_ns = monotonic_ns();
        if (devices_progress(round_ns, &deadline_ns) != DEVICE_BUSY)
            break;
    }
    serve_cqs(UINT64_MAX);
    send_held_events();
}

static void on_async_event(void *context_user, const struct device_event *event)
{
    struct context *context = context_user;
    struct object *object = event->user ? event->user : &context->object;

    if (event->type == IBV_EVENT_DEVICE_FATAL) {
        context_lose(context);
    } else if (event->type == IBV_EVENT_CQ_ERR && object->class->kind == KIND_CQ) {
        /* The client hears of it after the completions that did fit. */
        ((struct cq *)object)->device_overrun = true;
        cq_heat((struct cq *)object);
    } else if (marks_end_of_work(object, event->type)) {
        hold_event((struct qp *)object, event->type);
    } else {
        context_send_event(object, event->type, event->port, event->reason);
    }
}

static void on_qp_failed(void *qp_user, enum ibv_qp_state state, const char *reason)
{
    qp_set_state(qp_user, state, reason);
}

const struct device_host engine_host = {
    .cq_event = cq_on_device_event,
    .async_event = on_async_event,
    .refill_qp = work_queue_refill_qp,
    .refill_srq = work_queue_refill_srq,
    .qp_failed = on_qp_failed,
};

int engine_start(void)
{
    uv_idle_init(uv_default_loop(), &keep_awake);
    uv_timer_init(uv_default_loop(), &device_timer);
    uv_prepare_init(uv_default_loop(), &before_poll);
    uv_prepare_start(&before_poll, on_prepare);
    wait_policy_start();
    return lanes_start();
}

void engine_stop(void)
{
    uv_prepare_stop(&before_poll);
    lanes_stop();
}
