#include "client/compat/adopt/adopt.h"

#include <errno.h>
#include <stdio.h>

int adopt_range(const void *address, size_t length, bool writable, struct adopt_hold **hold,
                struct adopt_error *error)
{
    snprintf(error->message, sizeof(error->message), "ordinary memory cannot be shared yet");
    return -EOPNOTSUPP;
}

void adopt_release(struct adopt_hold *hold)
{
}

void adopt_synchronize(void)
{
}
