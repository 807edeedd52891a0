/* XRC domains. */
#pragma once

#include "daemon/device/soft/context.h"

/* Shared by all who open the same file, and alive until the last of them closes it. */
struct soft_domain;

int soft_open_xrcd(struct device_context *context, const struct device_xrcd_attr *attr,
                   struct device_xrcd **xrcd, struct error *error);
int soft_close_xrcd(struct device_xrcd *xrcd, struct error *error);

const struct soft_domain *soft_domain_of(const struct device_xrcd *xrcd);
