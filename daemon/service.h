/* Talks to the service manager. Without one, each call does nothing. */
#pragma once

#include "daemon/base/error.h"

/* Sets *fd to the socket that was passed in, or to -1. */
int service_take_socket(int *fd, struct error *error);
/* Says that the daemon is ready; from then on feeds the watchdog and updates the status. */
void service_start(void);
void service_reloading(void);
/* `failure` is NULL if the reload succeeded. */
void service_reloaded(const char *failure);
void service_stopping(void);
