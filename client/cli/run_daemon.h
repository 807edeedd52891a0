/* The daemon of `verbsctl run --private`. */
#pragma once

#include "client/cli/run_paths.h"

#include <sys/types.h>

/* None when zeroed. */
struct private_daemon {
    char *socket;
    pid_t keeper; /* the process that cleans up, even if verbsctl is killed */
    int lifeline; /* the keeper acts when this closes */
};

/* Returns once it is ready. Prints why if it fails. Stop it either way. */
bool private_daemon_start(struct private_daemon *daemon, const struct run_paths *paths);
/* Returns once it has exited and its folder is gone. */
void private_daemon_stop(struct private_daemon *daemon);
