/* The descriptor behind verbsd_get_fd(). */
#pragma once

#include "client/lib/connection.h"

/* Makes it ready if there is a call to complete or a request to send. Needs the lock. */
void submit_update_readiness(struct verbsd *connection);
