#include "daemon/base/worker.h"

#include <stdio.h>
#include <stdlib.h>

static size_t pending;

static void fill_seats(struct crew *crew);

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

void crew_init(struct crew *crew)
{
    *crew = (struct crew){0};
    list_init(&crew->waiting);
}

bool crew_is_idle(const struct crew *crew)
{
    for (size_t i = 0; i < CREW_SEATS; i++)
        if (crew->seats[i].job)
            return false;
    return true;
}

static void on_work(uv_work_t *request)
{
    struct job *job = container_of(request, struct seat, request)->job;

    job->work(job);
}

static void on_done(uv_work_t *request, int status)
{
    struct seat *seat = container_of(request, struct seat, request);

    seat->job->done(seat->job);
    seat->job = NULL;
    pending--;
    fill_seats(request->data);
}

static void fill_seats(struct crew *crew)
{
    for (size_t i = 0; i < CREW_SEATS && !list_is_empty(&crew->waiting); i++) {
        struct seat *seat = &crew->seats[i];

        if (seat->job)
            continue;
        seat->job = container_of(list_shift(&crew->waiting), struct job, link);
        seat->request.data = crew;
        uv_queue_work(uv_default_loop(), &seat->request, on_work, on_done);
    }
}

void crew_submit(struct crew *crew, struct job *job)
{
    pending++;
    list_append(&crew->waiting, &job->link);
    fill_seats(crew);
}
