/* Telling a program that asked for it that the daemon does not answer. */
#pragma once

#include "client/lib/connection.h"

/* transport_wait() for a reply. */
void stall_wait(struct verbsd *connection, bool (*is_done)(const void *subject),
                const void *subject, uint64_t deadline);
/* For programs that post and poll, and so never wait for a reply. Call it with no lock. */
void stall_probe(struct verbsd *connection);
