/* Clients and their objects, drawn as a tree. */
#pragma once

#include "client/cli/output.h"
#include "client/cli/session.h"

/* Print it with table_finish(). */
struct libscols_table *tree_table_new(void);
/* Sorts `objects`. */
void tree_table_add(struct libscols_table *table, const Verbsd__Client *client,
                    struct listing *objects);
