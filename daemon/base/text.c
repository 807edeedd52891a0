#include "daemon/base/text.h"

#include <stdbool.h>
#include <stdio.h>

char *text_escape(char *text, size_t size, const void *bytes, size_t length)
{
    const unsigned char *byte = bytes;
    size_t used = 0;

    for (; length; length--, byte++) {
        bool printable = *byte >= ' ' && *byte <= '~';

        if (used + (printable ? 1 : 4) >= size)
            break;
        if (printable)
            text[used++] = (char)*byte;
        else
            used += snprintf(text + used, size - used, "\\x%02x", *byte);
    }
    text[used] = '\0';
    return text;
}
