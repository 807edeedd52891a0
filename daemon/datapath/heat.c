#include "daemon/datapath/heat.h"

struct list hot_lanes = LIST_INITIALIZER(hot_lanes);
struct list hot_cqs = LIST_INITIALIZER(hot_cqs);
uint64_t round_ns, sends_posted;

void context_heat(struct context *context)
{
    while (!list_is_empty(&context->paused_queues))
        work_queue_heat(
            container_of(list_shift(&context->paused_queues), struct work_queue, hot_link));
    while (!list_is_empty(&context->paused_cqs))
        cq_heat(container_of(list_shift(&context->paused_cqs), struct cq, hot_link));
}
