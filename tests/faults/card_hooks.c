/* Lets any call of the simulated card or of its connection manager fail. */
#include "tests/double/card.h"
#include "tests/faults/control.h"

#include <stdlib.h>
#include <string.h>

DECLARE_HOOK(card_call);
DECLARE_HOOK(card_call_with);
DECLARE_HOOK(card_create);
DECLARE_HOOK(card_destroy);

static bool releases(const char *name)
{
    return strncmp(name, "de", 2) == 0 || strncmp(name, "close_", 6) == 0;
}

int hook_card_call(const char *name)
{
    /* Not EIO, which means that the card is gone. */
    errno = fault_strikes(releases(name) ? FAULT_CARD_RELEASE : FAULT_CARD, name) ? ETIMEDOUT : 0;
    return errno;
}

int hook_card_call_with(const char *name, const char *details)
{
    return hook_card_call(name);
}

void *hook_card_create(const char *name, size_t size)
{
    return hook_card_call(name) ? NULL : calloc(1, size);
}

int hook_card_destroy(const char *name, void *object)
{
    int result = hook_card_call(name);

    if (result == 0)
        free(object);
    return result;
}
