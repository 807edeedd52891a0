/* The requests about the daemon as a whole: its status, its accounts, and reloading. */
#pragma once

#include "daemon/verbs/call.h"

/* Connections that were turned away. */
struct refused_connections {
    uint64_t for_access, for_limits;
};

extern struct refused_connections refused_connections;

/* A tenant whose socket could not be made. */
struct down_tenant {
    struct list link;
    struct error reason;
    char name[];
};

extern struct list down_tenants;

/*
 * A `reload` request waits for a reload that began after it came, and gets its result.
 * `request_reload` must lead to the two calls below, but not answer before it returns.
 */
void reload_calls_prepare(void (*request_reload)(void));
/* A reload begins, for the requests that have come so far. */
void reload_calls_begin(void);
/* Answers those. `failure` goes with a negative `result`. */
void reload_calls_answer(int result, const char *failure);

int serve_get_status(struct call *call, const Verbsd__Empty *request);
int serve_list_accounts(struct call *call, const Verbsd__Page *request);
int serve_reload(struct call *call, const Verbsd__Empty *request);
