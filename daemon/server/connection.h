/* Serves one client: its requests in order, and the cleanup when it goes. */
#pragma once

/* Takes `fd`, a newly accepted socket. `tenant` is NULL for the main socket. */
void connection_open(int fd, const char *tenant);
/* Disconnects everyone; the list `clients` empties as their objects go. */
void connections_close_all(void);
