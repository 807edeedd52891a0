/* Buffers that the library mapped. They outlive their connection, so the process keeps the list. */
#pragma once

#include "client/lib/connection.h"

#include <verbsd.h>

/* Finds where a range of addresses lies in one of the connection's buffers. */
int buffer_find_extent(struct verbsd *connection, void *address, size_t length,
                       struct verbsd_extent *extent);
/* For a connection that is being freed. Its buffers go to the next that registers them. */
void buffers_disown(const struct verbsd *connection);
