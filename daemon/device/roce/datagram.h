/* Datagrams that arrive for UD QPs, and the IP multicast groups that those have joined. */
#pragma once

#include "daemon/device/roce/roce.h"

/* `qp` may be NULL. */
void roce_deliver_datagram(struct roce_device *device, struct soft_qp *qp,
                           const struct roce_envelope *envelope, const struct roce_packet *packet);

/* soft_link.join_group and leave_group */
int roce_join_group(struct soft_device *soft, const union ibv_gid *gid, void **membership,
                    struct error *error);
void roce_leave_group(void *membership);
