#include "client/lib/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <verbsd.h>

static _Thread_local char last_error[ERROR_TEXT_SIZE];

void last_error_set(const char *format, ...)
{
    char text[ERROR_TEXT_SIZE];
    va_list arguments;
    int saved = errno;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    memcpy(last_error, text, strlen(text) + 1);
    errno = saved;
}

int last_error_from_errno(const char *what)
{
    return fail(errno, "%s: %m", what);
}

const char *verbsd_last_error(void)
{
    return last_error;
}
