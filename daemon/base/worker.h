/*
 * Runs what may block on libuv's thread pool. Each user has a crew with a few seats, so that nobody
 * can take up the whole pool.
 */
#pragma once

#include "util/list.h"

#include <uv.h>

#define WORKER_THREADS 32
#define CREW_SEATS 2

struct job {
    struct list link;
    void (*work)(struct job *job); /* on a worker */
    void (*done)(struct job *job); /* then on the loop; may free the job, but not the crew */
};

struct crew {
    struct list waiting;
    struct seat {
        uv_work_t request;
        struct job *job;
    } seats[CREW_SEATS];
};

/* Before the first job. */
void workers_prepare(void);
/* Jobs that wait or run, in all crews. */
size_t workers_pending(void);

void crew_init(struct crew *crew);
bool crew_is_idle(const struct crew *crew);
void crew_submit(struct crew *crew, struct job *job);
