/* ibv_wr_*(): requests are collected from ibv_wr_start() on, and posted all or none. */
#pragma once

#include "client/compat/ibverbs/object.h"

/* The IBV_QP_EX_WITH_* flags that a type of QP can have. */
uint64_t batch_operations(enum ibv_qp_type type);

/* Sets qp->batch and the extended QP's functions. Returns 0 or -ENOMEM. */
int batch_attach(struct qp *qp);
/* Takes NULL. */
void batch_free(struct batch *batch);
