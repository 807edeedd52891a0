/* Multicast groups. One exists while it has members. */
#pragma once

#include "daemon/device/software/link.h"

#define SOFT_MULTICAST_QP_NUM 0xffffff
/* This bounds the time of one multicast send. */
#define SOFT_MAX_GROUP_MEMBERS 128
#define SOFT_MAX_ATTACHMENTS (1 << 20)

struct soft_attachment {
    struct soft_qp *qp;
    struct soft_group *group;
    uint16_t lid;
    struct list group_link, qp_link;
};

SOFT_OPERATION(attach_mcast);
SOFT_OPERATION(detach_mcast);
void soft_detach_all(struct soft_qp *qp);

/* The group's attachments, by `group_link`; NULL if it has none. */
struct list *soft_group_members(struct soft_device *device, const union ibv_gid *gid);
