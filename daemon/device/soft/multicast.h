/* Multicast groups. One exists while it has members. */
#pragma once

#include "daemon/device/soft/queues.h"

#define SOFT_MULTICAST_QP_NUM 0xffffff

struct soft_attachment {
    struct soft_qp *qp;
    struct soft_group *group;
    uint16_t lid;
    struct list group_link, qp_link;
};

int soft_attach_mcast(struct device_qp *qp, const union ibv_gid *gid, uint16_t lid,
                      struct error *error);
int soft_detach_mcast(struct device_qp *qp, const union ibv_gid *gid, uint16_t lid,
                      struct error *error);
void soft_detach_all(struct soft_qp *qp);

/* The group's attachments, by `group_link`; NULL if it has none. */
struct list *soft_group_members(struct soft_device *device, const union ibv_gid *gid);

static inline bool soft_gid_is_multicast(const union ibv_gid *gid)
{
    return gid->raw[0] == 0xff;
}
