/* Moving the QP that rdma_create_qp() gave an id. These do nothing to an id without one. */
#pragma once

#include "client/compat/rdmacm/id.h"

/* To RTS. The depths are those of `own`, or if that is NULL those that the peer agreed to. */
int qp_connect(struct id *id, const struct rdma_conn_param *own);
/* To ERR. */
int qp_flush(struct id *id);
