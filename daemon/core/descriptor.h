/*
 * A descriptor that came from a client. Closing one can block (a lingering socket, a FUSE file, the
 * last hold on gigabytes), so a worker does it, and it stays charged until then.
 */
#pragma once

#include "daemon/core/account.h"

struct descriptor {
    struct job job;
    struct account *account;
    int fd;
};

/* Takes `fd` and charges it, over quota if need be. If memory ran out, closes it and gives NULL. */
struct descriptor *descriptor_adopt(struct account *account, int fd);
/* Takes NULL. */
void descriptor_release(struct descriptor *descriptor);
/* Closes on the loop, for one that is known not to block, or under an interrupter. */
void descriptor_release_now(struct descriptor *descriptor);
