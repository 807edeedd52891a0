/*
 * verbsd-faulty is the daemon's own code, linked with hooks around what it calls. A test steers
 * them through the file named by $VERBSD_FAULTS, which both map; faulty.py is the other side.
 */
#pragma once

#include <stdbool.h>

enum fault_class {
    FAULT_NONE,
    FAULT_ALLOCATION,
    FAULT_DEVICE,
    FAULT_POLLING, /* device calls whose number depends on timing */
    FAULT_CARD,    /* a call of libibverbs or librdmacm that is not one of the next */
    FAULT_CARD_RELEASE,
};

/* Whether this call, of the function `site`, is to fail. */
bool fault_strikes(enum fault_class class, const char *site);
/* On a worker, stays here for as long as the test holds `site`. */
void fault_pause(const char *site);

/* Declares real_NAME and hook_NAME for a symbol that the linker's --wrap names. */
#define DECLARE_HOOK(name)                                                                         \
    extern typeof(name) real_##name __asm__("__real_" #name);                                      \
    extern typeof(name) hook_##name __asm__("__wrap_" #name)
