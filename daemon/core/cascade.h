/* Destroys an object after all that depends on it, in slices. The only way that objects go. */
#pragma once

#include "daemon/core/context.h"

/* The work goes on, and its callback will give the result. */
#define PENDING 1

struct cascade {
    uint64_t counts[KIND_COUNT];
    struct error error;

    struct object *root, *current;
    bool forced;
    void (*done)(struct cascade *cascade, int result);
    struct task task;
    struct context_job job;
    int job_result;
};

/*
 * Returns the result or PENDING. A client's root is only emptied. If the device refuses an object,
 * a `forced` cascade sets it aside, with all that it depends on, until its context closes. Any
 * other stops with the error.
 */
int cascade_start(struct cascade *cascade, struct object *root, bool forced,
                  void (*done)(struct cascade *cascade, int result));
/* The same for the object alone, which the device must refuse if it still has dependants. */
int cascade_start_single(struct cascade *cascade, struct object *object,
                         void (*done)(struct cascade *cascade, int result));
