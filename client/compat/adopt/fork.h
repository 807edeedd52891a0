/* Gives a forked child private copies of the shared pages, and keeps the parent's shared. */
#pragma once

#include <stdbool.h>

void fork_install_handlers(void);
bool fork_handlers_installed(void);
