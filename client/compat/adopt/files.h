/* Descriptors for the files that a program has mapped shared. */
#pragma once

#include "client/compat/adopt/maps.h"

/*
 * Opens the file behind a mapping, for writing too if the mapping is writable, and gives its size.
 * Returns a new descriptor, -ENOENT if there is no way to the file, -EMEDIUMTYPE if it is not in
 * memory, or -EMFILE.
 */
int files_open(const struct mapping *mapping, uint64_t *size);
