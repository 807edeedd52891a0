/* Reads the configuration again. A bad one changes nothing, and a good one drops no client. */
#pragma once

#include "daemon/config/config.h"

/* For the first load too. Slow, since it may scan the host's devices. Any thread may call it. */
void log_config_warnings(const struct config *config);

/* `path` is as for config_load(), and must stay. */
void reload_prepare(const char *path);
void reload_request(void);
/* A reload that is under way is thrown away. */
void reload_stop(void);
