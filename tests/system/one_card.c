/* Gives the daemon a host with one card, card0, which it refuses if $CARD_REFUSAL is set. */
#include "daemon/device/device.h"

#include <stdlib.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's name */
int __wrap_ibverbs_scan(struct device ***devices, struct error *error);

static void release(struct device *device)
{
    free(device);
}

int __wrap_ibverbs_scan(struct device ***devices, struct error *error)
{
    static const struct device_ops ops = {.release = release};
    struct device *card = malloc(sizeof(*card));

    *devices = calloc(1, sizeof(void *));
    if (!card || !*devices)
        abort();
    *card = (struct device){.ops = &ops, .name = "card0", .unsupported = getenv("CARD_REFUSAL")};
    **devices = card;
    return 1;
}
/* NOLINTEND(bugprone-reserved-identifier) */
