/* `reload` requests. Each waits for a reload that began after it came, and gets its result. */
#pragma once

#include "daemon/verbs/call.h"

/* `request_reload` must lead to the two calls below, but not answer before it returns. */
void reload_calls_prepare(void (*request_reload)(void));
/* A reload begins, for the requests that have come so far. */
void reload_calls_begin(void);
/* Answers those. `failure` goes with a negative `result`. */
void reload_calls_answer(int result, const char *failure);

int serve_reload(struct call *call, const Verbsd__Empty *request);
