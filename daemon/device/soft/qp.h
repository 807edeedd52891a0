/* Creating, changing and destroying QPs. */
#pragma once

#include "daemon/device/soft/queues.h"

int soft_create_qp(struct device_context *context, const struct device_qp_attr *attr, void *user,
                   struct device_qp **qp, struct error *error);
int soft_open_qp(struct device_xrcd *xrcd, uint32_t qp_num, void *user, struct device_qp **qp,
                 struct error *error);
int soft_query_qp(struct device_qp *qp, struct ibv_qp_attr *attr, struct error *error);
int soft_destroy_qp(struct device_qp *qp, struct error *error);

/* Changes nothing if it fails. */
int soft_modify_qp(struct device_qp *qp, const struct ibv_qp_attr *attr, unsigned mask,
                   struct error *error);
