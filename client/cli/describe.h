/* Clients, objects and activities, as text and as JSON. */
#pragma once

#include "client/cli/output.h"
#include "proto/verbsd.pb-c.h"

/* "qp:5": the kind, and the handle's index among the client's live objects. */
struct word handle_word(uint64_t handle);
/* "alice", or "root@web" for a tenant's client. */
struct word client_user_word(const Verbsd__Client *client);
/* "qp_num=17 state=RTS uses=cq:4", to free. */
char *object_details(const Verbsd__Object *object);
/* One line, with its time and its client. */
void activity_print(FILE *stream, const Verbsd__Activity *activity);

json_t *client_json(const Verbsd__Client *client);
json_t *object_json(const Verbsd__Object *object);
json_t *kind_counts_json(Verbsd__KindCount *const *counts, size_t count);
json_t *activity_json(const Verbsd__Activity *activity);
