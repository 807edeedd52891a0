/* Dropping the completions of QPs that were destroyed or reset. Needs the connection's lock. */
#pragma once

#include "client/lib/object.h"

/* Notes the QP in its CQs, and those in the list `cqs`, so that many QPs cost one pass a CQ. */
void purge_note(struct verbsd *connection, struct list *cqs, const struct object *qp);
/* Drops all that a CQ holds as it goes, and takes it off that list. */
void purge_all(struct verbsd *connection, struct object *cq);
/* Leaves the list empty. */
void purge_run(struct verbsd *connection, struct list *cqs);
