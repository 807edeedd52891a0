#include "daemon/datapath/engine.h"

#include "daemon/core/devices.h"
#include "daemon/datapath/completion.h"
#include "daemon/datapath/device_events.h"
#include "daemon/datapath/heat.h"
#include "daemon/datapath/lane.h"
#include "daemon/datapath/wait_policy.h"

/*
 * Rounds go on for a turn before the loop looks at its sockets. Where that look is slow, or finds
 * work of its own, the turn grows to keep it a small share of the time.
 */
#define SHORTEST_TURN_NS (25 * NS_PER_US)
#define LONGEST_TURN_NS TASK_SLICE_NS
#define TURN_PER_LOOK 20
/* Reading the clock costs more than an empty round, and far more where it is a system call. */
#define POLLS_PER_CLOCK_READ 32
#define LANES_PER_ROUND 16
#define CQS_PER_ROUND 64
#define CATCH_UP_ROUNDS 4

static uv_prepare_t before_poll;
static uv_idle_t keep_awake;
static uv_timer_t device_timer;
static uint64_t timer_deadline_ns;
static uint64_t interrupted_ns; /* when the last turn ended with work left, or 0 */

/* These two say whether there was any work. */
static bool serve_lanes(uint64_t linger_ns)
{
    const struct list *last = hot_lanes.previous, *link = NULL;
    bool worked = false;

    for (int i = 0; i < LANES_PER_ROUND && link != last && !list_is_empty(&hot_lanes); i++) {
        link = list_rotate(&hot_lanes);
        worked |= lane_serve(container_of(link, struct lane, hot_link), linger_ns);
    }
    return worked;
}

static bool serve_cqs(uint64_t linger_ns)
{
    const struct list *last = hot_cqs.previous, *link = NULL;
    bool worked = false;

    for (int i = 0; i < CQS_PER_ROUND && link != last && !list_is_empty(&hot_cqs); i++) {
        link = list_rotate(&hot_cqs);
        worked |= cq_serve(container_of(link, struct cq, hot_link), linger_ns);
    }
    return worked;
}

enum round_result {
    ROUND_COLD,   /* the loop can sleep */
    ROUND_POLLED, /* something is hot, but had no work */
    ROUND_WORKED,
};

static enum round_result run_round(uint64_t *deadline_ns)
{
    uint64_t linger_ns = wait_policy_begin_round();
    bool worked = serve_lanes(linger_ns);
    enum device_progress progress = devices_progress(round_ns, deadline_ns);
    bool had_cqs;

    device_events_send_held();
    had_cqs = !list_is_empty(&hot_cqs);
    worked |= serve_cqs(linger_ns);
    worked |= wait_policy_end_round(progress == DEVICE_IDLE);
    /* A completion can make work for a device, as an overrun does, so the device looks last. */
    if (progress != DEVICE_BUSY && !had_cqs && list_is_empty(&hot_lanes))
        return ROUND_COLD;
    return worked || progress != DEVICE_IDLE ? ROUND_WORKED : ROUND_POLLED;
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

/* True if work is left. */
static bool run_turn(void)
{
    uint64_t turn_end_ns, deadline_ns;
    enum round_result result;
    unsigned polls = 0;

    round_ns = monotonic_ns();
    turn_end_ns = round_ns + turn_length_ns();
    while ((result = run_round(&deadline_ns)) != ROUND_COLD) {
        if (result == ROUND_POLLED && ++polls % POLLS_PER_CLOCK_READ)
            continue;
        round_ns = monotonic_ns();
        if (round_ns >= turn_end_ns) {
            interrupted_ns = round_ns;
            return true;
        }
    }
    interrupted_ns = 0;
    set_timer(deadline_ns);
    return false;
}

static void on_prepare(uv_prepare_t *handle)
{
    bool unfinished = run_turn();

    /* Starting a job can heat a CQ, which then has to be put aside or cooled. */
    if (contexts_start_jobs() || unfinished || !list_is_empty(&hot_cqs))
        uv_idle_start(&keep_awake, wake_up);
    else
        uv_idle_stop(&keep_awake);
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
    device_events_send_held();
}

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
