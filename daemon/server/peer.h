/* Who is at the other end of a socket, by the kernel's word. */
#pragma once

#include "daemon/config/config.h"

/* Sets all of `who` but its tenant. The caller frees who->groups, also after a failure. */
int peer_identify(int fd, struct identity *who, pid_t *pid);
/* Whether it connected from the daemon's network namespace; false if that cannot be told. */
bool peer_shares_network(int fd);
