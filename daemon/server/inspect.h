/* The handlers of requests that look at clients, or end them. */
#pragma once

#include "daemon/verbs/call.h"

int serve_get_status(struct call *call, const Verbsd__Empty *request);
int serve_list_accounts(struct call *call, const Verbsd__Page *request);
int serve_list_clients(struct call *call, const Verbsd__Page *request);
int serve_list_objects(struct call *call, const Verbsd__ListObjects *request);
int serve_kick_client(struct call *call, const Verbsd__KickClient *request);
int serve_watch(struct call *call, const Verbsd__Watch *request);
