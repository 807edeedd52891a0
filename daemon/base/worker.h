/*
 * Runs what may block on libuv's thread pool. Each user has a queue of jobs with a few slots, so
 * that nobody can take up the whole pool.
 */
#pragma once

#include "util/list.h"

#include <uv.h>

#define WORKER_THREADS 32
#define WORKERS_PER_QUEUE 2

struct job {
    struct list link;
    void (*work)(struct job *job); /* on a worker */
    void (*done)(struct job *job); /* then on the loop; may free the job, but not its queue */
};

struct job_queue {
    struct list waiting;
    struct job_slot {
        uv_work_t request;
        struct job *job;
    } slots[WORKERS_PER_QUEUE];
};

/* Before the first job. */
void workers_prepare(void);
/* Jobs that wait or run, in all queues. */
size_t workers_pending(void);

void job_queue_init(struct job_queue *jobs);
bool job_queue_is_idle(const struct job_queue *jobs);
void job_queue_submit(struct job_queue *jobs, struct job *job);
