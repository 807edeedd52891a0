/*
 * Shared pages that are private for the length of a fork, so that the kernel copies them like any
 * others. Stacks, allocator state and whatever else lies beside a region need that: the child
 * writes to them before any fork handler runs, and must find them as they were at the instant of
 * the fork.
 *
 * A lent page is a private mapping of its place in the store, which is how it is found again even
 * if the program moves it. Afterwards the bytes that the parent changed are written back, beside
 * those that the daemon changed meanwhile.
 *
 * All but loan_finish() are for quiet jobs.
 */
#pragma once

#include "client/compat/adopt/pages.h"

int loan_add(struct span span);

/* In the parent: makes each lent page and the store agree, and keeps it lent or shares it again. */
int loan_reconcile(void *unused);
int loan_end(void *unused);

/* In the child: turns the lent pages into ordinary memory. */
int loan_keep(void *unused);

bool loan_is_open(void);
void loan_finish(void);
