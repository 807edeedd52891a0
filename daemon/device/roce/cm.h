/* rdma_cm on the wire: the InfiniBand connection manager, in datagrams to QP 1. */
#pragma once

#include "daemon/device/cm.h"
#include "daemon/device/roce/roce.h"

/* Sets `device->cm` and the device's connection manager. False if memory ran out. */
bool roce_cm_start(struct roce_device *device);
/* Once all its sockets are closed. Also for a device that it has not started on. */
void roce_cm_stop(struct roce_device *device);
/* For a datagram to QP 1 with the right Q_Key. Its payload is untrusted. */
void roce_cm_receive(struct roce_device *device, const union ibv_gid *source,
                     const struct roce_packet *packet);
