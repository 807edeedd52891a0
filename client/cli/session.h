/*
 * verbsctl's own connection, and the watching requests. A call that fails has printed why, and
 * returns false or NULL.
 */
#pragma once

#include "client/cli/command.h"
#include "client/lib/rpc.h"

/* How long verbsctl waits for the daemon to answer, or to do what it must. */
#define PATIENCE_MS 30000

/* All pages of a list. `items` point into `pages`. Empty when zeroed, and after a failure. */
struct listing {
    void **items;
    size_t count, capacity;
    Verbsd__Reply **pages;
    size_t page_count;
};

void listing_clear(struct listing *listing);

/* End it with verbsd_disconnect(). */
struct verbsd *session_open(const char *socket_path);

/* Those that match --pid and --user, in order of id, without the asking connection. */
bool session_list_clients(struct verbsd *session, const struct arguments *filter,
                          struct listing *clients);
/* A client that has gone meanwhile has none. */
bool session_list_objects(struct verbsd *session, uint64_t client, struct listing *objects);
bool session_list_devices(struct verbsd *session, struct listing *devices);

bool client_matches(const Verbsd__Client *client, const struct arguments *filter);

/* Connects, and gives `report` the totals and the accounts in sight. Returns the exit status. */
int session_report(const struct arguments *arguments,
                   void (*report)(const Verbsd__Status *status, const struct listing *accounts));
