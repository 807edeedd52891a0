/* What lasts as long as a run: its folder and, with --private, its daemon. */
#pragma once

#include "client/cli/run_paths.h"

#include <sys/types.h>

/* None when zeroed. */
struct run_keeper {
    char *folder;
    char *socket; /* the private daemon's */
    pid_t pid;    /* the process that cleans up, even if verbsctl is killed */
    int lifeline; /* it acts when this closes */
};

/* Returns once the daemon is ready. Prints why if it fails. Stop it either way. */
bool run_keeper_start(struct run_keeper *keeper, const struct run_paths *paths, bool with_daemon);
/* Returns once the daemon has exited and the folder is gone. */
void run_keeper_stop(struct run_keeper *keeper);
