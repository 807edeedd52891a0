/* Follows what the command's processes do in the daemon, and tells the user what matters. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct run_watch {
    struct verbsd *connection;
    int fd;           /* to poll for reading; -1 once there is nothing more to learn */
    uint64_t session; /* for the command's $VERBSD_SESSION */
    bool explains;
    bool may_have_opened; /* a device was opened, or there is no telling */
    unsigned connections; /* the command's, whose end is not yet reported */
};

/* Takes over the connection. Prints why if it fails. Stop it either way. */
bool run_watch_start(struct run_watch *watch, struct verbsd *connection, bool explains);
/* Takes what is waiting on `fd`. */
void run_watch_read(struct run_watch *watch);
/* After the command has exited: takes the rest, and warns if it never opened a device. */
void run_watch_finish(struct run_watch *watch, const char *program);
void run_watch_stop(struct run_watch *watch);
