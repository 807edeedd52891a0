/* Keeps a connection channel's descriptor readable only while an event waits. */
#pragma once

#include "client/lib/connection.h"
#include "proto/cm.h"

#include <verbsd_cm.h>

/* 0 unless `id` is a connection id. */
uint64_t cm_channel_of(struct verbsd *connection, uint64_t id);
/* After an id has left the channel, taking its events. Takes 0. */
void cm_channel_refresh(struct verbsd *connection, uint64_t channel);

void cm_route_export(const Verbsd__CmRoute *message, struct verbsd_cm_route *route);
