/* Memory that the daemon can map. */
#pragma once

#include <stddef.h>

/* Maps a new memfd, sealed at `size`. Gives its descriptor, or an error. */
int shared_memory_create(const char *name, size_t size, void **address);
/* Faults pages in here, so that this process's cgroup pays for them and not the daemon's. */
int shared_memory_populate(void *address, size_t size);
