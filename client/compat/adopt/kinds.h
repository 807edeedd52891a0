/* Which memory can be shared, and what to tell the user about the rest. */
#pragma once

#include "client/compat/adopt/adopt.h"
#include "client/compat/adopt/maps.h"

/* Fills *error, and returns `code`. */
__attribute__((format(printf, 3, 4))) int kinds_refuse(struct adopt_error *error, int code,
                                                       const char *format, ...);

/* Returns 0 for a mapping that is in the store or can move there, or else explains why not. */
int kinds_check(const struct mapping *mapping, bool writable, struct adopt_error *error);

/* Explains a negative errno from any other part of this library, and returns the one to report. */
int kinds_explain(int code, struct adopt_error *error);
