/* Makes bytes from a client safe to show. */
#pragma once

#include <stddef.h>

/*
 * Copies printable ASCII, and writes any other byte as \xNN. Cuts to `size`, never inside an
 * escape. Escaping twice changes nothing. Returns `text`.
 */
char *text_escape(char *text, size_t size, const void *bytes, size_t length);
