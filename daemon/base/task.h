/* Work that goes on in a later turn of the loop, so that a long job is done in slices. */
#pragma once

#include "util/list.h"

/* How long one task, or one connection's requests, may keep the loop. */
#define TASK_SLICE_NS (200 * NS_PER_US)

struct task {
    struct list link;
    void (*run)(struct task *task);
};

void tasks_start(void);

/* Runs it once, after the others that wait. Does nothing if it waits already. */
void task_schedule(struct task *task);
void task_cancel(struct task *task);
