/* How two configurations differ, for the log. */
#pragma once

#include "daemon/config/config.h"

/* Slow. Lines such as "added [quota] qps = 7", to free; NULL if memory ran out. */
char *changes_describe(const struct config *before, const struct config *after);
void changes_log(const char *changes);
