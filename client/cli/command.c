#include "client/cli/command.h"

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((format(printf, 1, 0))) static void complain(const char *format, va_list values)
{
    fflush(stdout);
    fputs("verbsctl: ", stderr);
    vfprintf(stderr, format, values);
    fputc('\n', stderr);
}

int fail(const char *format, ...)
{
    va_list values;

    va_start(values, format);
    complain(format, values);
    va_end(values);
    return EXIT_FAILURE;
}

int fail_usage(const char *format, ...)
{
    va_list values;

    va_start(values, format);
    complain(format, values);
    va_end(values);
    fputs("Try 'verbsctl --help'.\n", stderr);
    return EXIT_USAGE;
}

void *allocated(void *pointer)
{
    if (!pointer)
        exit(fail("out of memory"));
    return pointer;
}

bool parse_number(const char *text, uint64_t maximum, uint64_t *number)
{
    char *end;

    if (!isdigit((unsigned char)text[0]))
        return false;
    errno = 0;
    *number = strtoull(text, &end, 10);
    return !errno && !*end && *number <= maximum;
}
