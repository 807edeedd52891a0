/* The spelling of values: words, numbers and sizes. */
#pragma once

#include "daemon/base/error.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* Cuts the outer spaces off `text`, in place. */
char *value_trim(char *text);
/* Cuts spaces, and then one pair of quotes around the whole, off `text`, in place. */
char *value_unquote(char *text);
/*
 * Cuts the next word, which may be quoted, out of a list. Returns 1, or 0 at its end. A comma that
 * is quoted, or is followed by a digit, stays in the word.
 */
int value_next_word(char **cursor, char **word, struct error *error);
/* Reads decimal digits, or hexadecimal ones after 0x, and moves past them. */
bool value_scan_number(const char **cursor, uint64_t *number);
/* A count or "unlimited"; with `is_bytes`, also "512M" or "1.5 GiB". */
int value_parse_limit(const char *text, bool is_bytes, uint64_t *limit, struct error *error);
void value_print_limit(uint64_t limit, bool is_bytes, FILE *stream);
/* The number of single-character edits between two words. */
unsigned value_distance(const char *typed, const char *known);
