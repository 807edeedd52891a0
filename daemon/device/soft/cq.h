/* Completion queues. */
#pragma once

#include "daemon/device/soft/context.h"

/* Timestamps count CLOCK_MONOTONIC's nanoseconds. */
#define SOFT_CLOCK_KHZ 1000000

int soft_create_cq(struct device_context *context, const struct device_cq_attr *attr, void *user,
                   struct device_cq **cq, struct error *error);
int soft_resize_cq(struct device_cq *cq, uint32_t cqe, struct error *error);
int soft_destroy_cq(struct device_cq *cq, struct error *error);
int soft_poll_cq(struct device_cq *cq, unsigned count, struct device_wc *completions);
int soft_req_notify_cq(struct device_cq *cq, bool solicited_only);

/* Copies `wc` and `reason`, which may be NULL. False if the CQ has overrun, now or earlier. */
bool soft_cq_add(struct device_cq *cq, const struct ibv_wc *wc, bool solicited, const char *reason);
