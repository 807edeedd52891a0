/* The clients that asked for a live stream of activity. */
#pragma once

#include "daemon/core/event_stream.h"

/* Each event goes to each watcher at once, on the loop, so their number is limited. */
#define MAX_WATCHES_PER_ACCOUNT 64

int watch_start(struct client *client, struct descriptor **socket, uint64_t session, uint32_t types,
                struct error *error);
/* Does nothing if the client does not watch. */
void watch_stop(const struct client *client);

bool watch_is_wanted(const struct client *about, Verbsd__Activity__Type type);
void watch_broadcast(const struct client *about, Verbsd__Activity *activity);
