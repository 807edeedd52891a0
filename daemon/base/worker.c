#include "daemon/base/worker.h"

#include <stdio.h>
#include <stdlib.h>

static size_t pending;

static void fill_slots(struct job_queue *jobs);

void workers_prepare(void)
{
    char count[16];

    snprintf(count, sizeof(count), "%d", WORKER_THREADS);
    setenv("UV_THREADPOOL_SIZE", count, 1);
}

size_t workers_pending(void)
{
    return pending;
}

void job_queue_init(struct job_queue *jobs)
{
    *jobs = (struct job_queue){0};
    list_init(&jobs->waiting);
}

bool job_queue_is_idle(const struct job_queue *jobs)
{
    for (size_t i = 0; i < WORKERS_PER_QUEUE; i++)
        if (jobs->slots[i].job)
            return false;
    return true;
}

static void on_work(uv_work_t *request)
{
    struct job *job = container_of(request, struct job_slot, request)->job;

    job->work(job);
}

static void on_done(uv_work_t *request, int status)
{
    struct job_slot *slot = container_of(request, struct job_slot, request);

    slot->job->done(slot->job);
    slot->job = NULL;
    pending--;
    fill_slots(request->data);
}

static void fill_slots(struct job_queue *jobs)
{
    for (size_t i = 0; i < WORKERS_PER_QUEUE && !list_is_empty(&jobs->waiting); i++) {
        struct job_slot *slot = &jobs->slots[i];

        if (slot->job)
            continue;
        slot->job = container_of(list_shift(&jobs->waiting), struct job, link);
        slot->request.data = jobs;
        uv_queue_work(uv_default_loop(), &slot->request, on_work, on_done);
    }
}

void job_queue_submit(struct job_queue *jobs, struct job *job)
{
    pending++;
    list_append(&jobs->waiting, &job->link);
    fill_slots(jobs);
}
