/* Serves one client: its requests in order, and the cleanup when it goes. */
#pragma once

#include <stdint.h>

/* Connections that were turned away. */
struct refused_connections {
    uint64_t for_access, for_limits;
};

extern struct refused_connections refused_connections;

/* Takes `fd`, a newly accepted socket. `tenant` is NULL for the main socket. */
void connection_open(int fd, const char *tenant);
/* Disconnects everyone; the list `clients` empties as their objects go. */
void connections_dismiss_all(void);
