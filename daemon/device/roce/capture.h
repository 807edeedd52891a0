/* A pcap file of the packets that all RoCE devices send and receive. */
#pragma once

#include "daemon/device/roce/packet.h"

#include <sys/uio.h>

bool roce_is_capturing(void);
/* `parts` are the UDP payload of one packet. It never blocks. */
void roce_capture(const struct roce_envelope *envelope, const struct iovec *parts, size_t count);
