/* Each part of the library enters the verbs that <infiniband/verbs.h> calls through tables. */
#pragma once

#include "client/compat/ibverbs/object.h"

void query_install(struct verbs_context *context);
void memory_install(struct verbs_context *context);
void domain_install(struct verbs_context *context);
void cq_install(struct verbs_context *context);
void qp_install(struct verbs_context *context);
void post_install(struct verbs_context *context);

/* Makes the pages of a closed context's regions ordinary again. */
void memory_release_regions(struct context *context);

/* Sets qp->batch and the functions of ibv_wr_*(). Returns 0 or -ENOMEM. */
int batch_attach(struct qp *qp);
/* Takes NULL. */
void batch_free(struct batch *batch);
