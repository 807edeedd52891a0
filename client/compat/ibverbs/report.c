#include "client/compat/ibverbs/report.h"

#include <ctype.h>
#include <stdatomic.h>
#include <stdio.h>

#define MAX_REPORTS 32

/* FNV-1a over the words that have no digit in them. Never 0. */
static uint64_t hash_words(const char *text)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325), before_word = hash;
    bool has_digit = false;

    for (;; text++) {
        if (*text && *text != ' ') {
            has_digit = has_digit || isdigit((unsigned char)*text);
            hash = (hash ^ (unsigned char)*text) * UINT64_C(0x100000001b3);
            continue;
        }
        if (has_digit)
            hash = before_word;
        if (!*text)
            return hash | 1;
        before_word = hash;
        has_digit = false;
    }
}

void report_once(const char *sentence)
{
    static _Atomic uint64_t reported[MAX_REPORTS];
    uint64_t hash = hash_words(sentence);

    for (size_t i = 0; i < MAX_REPORTS; i++) {
        uint64_t found = 0;

        if (atomic_compare_exchange_strong(&reported[i], &found, hash))
            fprintf(stderr, "verbsd: %s\n", sentence);
        if (found == 0 || found == hash)
            return;
    }
}

int verbsd_compat_errno(int result)
{
    int error = -result;

    if (result >= 0)
        return 0;
    if (result == -EDQUOT || is_disconnected(result))
        report_once(verbsd_last_error());

    if (result == -EDQUOT)
        error = ENOMEM;
    else if (result == -ENOTCONN || result == -ESTALE)
        error = EIO; /* As after a device is unplugged. */
    else if (result == -ECHILD)
        error = EACCES;
    errno = error;
    return error;
}
