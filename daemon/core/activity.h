/* Tells the log and the watchers what clients do. Log lines are rate limited by account. */
#pragma once

#include "daemon/core/client.h"

void activity_connected(const struct client *client);
void activity_disconnected(const struct client *client, const uint64_t left_behind[KIND_COUNT]);
void activity_created(const struct object *object);
void activity_destroyed(const struct object *object);
void activity_failed(const struct object *object, const char *text);
void activity_access_dropped(const struct client *client, const char *text);
void activity_refused(const struct client *client, const char *request, const char *reason);
/* A warning for the log alone. `object` may be NULL. */
void activity_warn(const struct client *client, const struct object *object, const char *text);
