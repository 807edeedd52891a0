/* Why something was refused, in a sentence for the person who asked. */
#pragma once

#include <errno.h>

#define ERROR_TEXT_SIZE 256

struct error {
    char text[ERROR_TEXT_SIZE];
};

void error_format(struct error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Writes the sentence and evaluates to the negated errno `code`: `return refuse(error, ...)`. */
#define refuse(error, code, ...) (error_format((error), __VA_ARGS__), -(code))

#define refuse_no_memory(error) refuse((error), ENOMEM, "the daemon is out of memory")
