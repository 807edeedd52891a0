/*
 * Before Linux 6.11, looking up one address means reading the list of all mappings below it, and
 * each region that stands alone adds to that list. Once the list is long, these answer the two
 * usual questions by other means. They return false when they cannot tell.
 */
#pragma once

#include "client/compat/adopt/maps.h"

/* Notes a mapping that a full lookup found. */
void shortcut_remember(const struct mapping *mapping);

/* Whether these few pages are writable anonymous memory, in the mapping that was noted last. */
bool shortcut_find_plain(uint64_t start, uint64_t end, struct mapping *mapping);

/* Whether a mapping of the store has exactly these bounds. For quiet jobs. */
bool shortcut_find_stored(uint64_t start, uint64_t end, struct mapping *mapping);
