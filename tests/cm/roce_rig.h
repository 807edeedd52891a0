/* Makes the rig's device a RoCE one, on the rig's clock, with a socket that sends nothing. */
#pragma once

#include "daemon/device/roce/cm.h"
#include "daemon/device/roce/cm_message.h"
#include "tests/unit/soft/rig.h"

#define PORT 7471

/* Declares what the linker puts in place of a function. */
#define HOOK(name) __typeof__(name) hook_##name __asm__("__wrap_" #name)

/* The device, its peer and a stranger. */
extern const union ibv_gid hosts[3];
extern struct roce_device *roce;
extern struct cm_message latest_sent;

/* It listens on PORT, or has sent a request to the peer. */
struct cm_socket *open_socket(const struct cm_callbacks *callbacks, void *user,
                              enum rdma_port_space space, bool listens);
int roce_rig_teardown(void **state);
