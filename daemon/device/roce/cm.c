#include "daemon/device/roce/cm.h"

bool roce_cm_start(struct roce_device *device)
{
    return true;
}

void roce_cm_stop(struct roce_device *device)
{
}

void roce_cm_receive(struct roce_device *device, const union ibv_gid *source,
                     const struct roce_packet *packet)
{
}
