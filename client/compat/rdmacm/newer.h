/* What librdmacm has gained since rdma-core 44, whose headers must be enough for a build. */
#pragma once

#include <rdma/rdma_cma.h>
#include <sys/epoll.h>

/* Further values of enum rdma_cm_event_type. */
enum {
    EVENT_ADDRINFO_RESOLVED = RDMA_CM_EVENT_TIMEWAIT_EXIT + 1,
    EVENT_ADDRINFO_ERROR,
    EVENT_USER,
};

#ifndef RAI_SA
#define RAI_SA 0x10
#endif

int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service,
                          const struct rdma_addrinfo *hints);
int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **info);
int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status,
                        uint64_t arg);

int repoll_create(int flags);
int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event);
int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout);
