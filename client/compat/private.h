/*
 * What the drop-in libibverbs gives to the drop-in librdmacm, under the symbol version
 * VERBSD_PRIVATE. The two are installed together, so this may change from release to release.
 */
#pragma once

#include <verbsd.h>

/*
 * The process's connection, which is made on first use, and anew after fork() or once
 * ibv_get_device_list() has found the daemon gone. One that is returned stays valid for ever.
 * Fails with NULL and errno.
 */
struct verbsd *verbsd_compat_connection(void);

/* The connection that a context and its objects belong to, and their handles on it. */
struct verbsd *verbsd_compat_context_connection(struct ibv_context *context);
verbsd_context verbsd_compat_context(struct ibv_context *context);
verbsd_qp verbsd_compat_qp(struct ibv_qp *qp);

/*
 * Turns the result of a libverbsd call into 0 or the positive errno that verbs would give, which is
 * also stored in errno. If that errno hides the cause, the cause is printed, once.
 */
int verbsd_compat_errno(int result);
