/* The requests that list, watch or kick clients. */
#pragma once

#include "daemon/verbs/call.h"

int serve_list_clients(struct call *call, const Verbsd__Page *request);
int serve_list_objects(struct call *call, const Verbsd__ListObjects *request);
int serve_kick_client(struct call *call, const Verbsd__KickClient *request);
int serve_watch(struct call *call, const Verbsd__Watch *request);
/* Does nothing if the client does not watch. */
void watch_stop(const struct client *client);
