/* Which memory can be shared, and what to tell the user about the rest. */
#pragma once

#include "client/compat/adopt/adopt.h"
#include "client/compat/adopt/maps.h"

/* Fills *error, and returns `code`. */
__attribute__((format(printf, 3, 4))) int kinds_refuse(struct adopt_error *error, int code,
                                                       const char *format, ...);

/* Returns 0 for a mapping that has the rights, or else explains what it lacks. */
int kinds_check_rights(const struct mapping *mapping, bool writable, struct adopt_error *error);

/* Returns 0 for a mapping that is in the store or can move there, or else explains why not. */
int kinds_check_movable(const struct mapping *mapping, struct adopt_error *error);

/* Explains a failure of files_open(). */
int kinds_explain_file(const struct mapping *mapping, int code, struct adopt_error *error);

/* Explains a negative errno from any other part of this library, and returns the one to report. */
int kinds_explain(int code, struct adopt_error *error);
