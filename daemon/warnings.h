/* Settings that loaded, but may not mean what their author meant. */
#pragma once

#include "daemon/config/config.h"

/* Slow, since it may scan the host's devices. Any thread may call it. */
void warnings_log(const struct config *config);
