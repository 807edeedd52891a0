#include "daemon/base/task.h"

#include <uv.h>

static struct list waiting = LIST_INITIALIZER(waiting);
static uv_idle_t idle;

static void run_tasks(uv_idle_t *handle)
{
    uint64_t deadline = monotonic_ns() + TASK_SLICE_NS;

    while (!list_is_empty(&waiting)) {
        struct task *task = container_of(list_shift(&waiting), struct task, link);

        task->run(task);
        if (monotonic_ns() >= deadline)
            return;
    }
    uv_idle_stop(&idle);
}

void tasks_start(void)
{
    uv_idle_init(uv_default_loop(), &idle);
}

void task_schedule(struct task *task)
{
    if (list_is_linked(&task->link))
        return;
    list_append(&waiting, &task->link);
    uv_idle_start(&idle, run_tasks);
}

void task_cancel(struct task *task)
{
    list_remove(&task->link);
}
