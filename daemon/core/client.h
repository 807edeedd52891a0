/* One connection's identity and objects. The socket itself is the server's. */
#pragma once

#include "daemon/base/task.h"
#include "daemon/core/account.h"
#include "daemon/core/handle_table.h"

#define CLIENT_COMMAND_BYTES 64

struct lane;

struct client {
    struct list link;
    uint64_t id, session;
    pid_t pid;
    bool shares_network;      /* it connected from the daemon's network namespace */
    struct identity identity; /* its groups are the client's, its tenant the account's */
    char command[CLIENT_COMMAND_BYTES * 4 + 1]; /* escaped */
    struct account *account;
    struct limits quota;

    struct object *root; /* owns contexts and buffers; has no handle */
    struct handle_table handles;
    uint64_t handle_bytes_charged;
    uint64_t object_count, registered_bytes;
    struct lane *lane;              /* the data path's */
    struct descriptor *memory_file; /* once it has shared `space` */
    struct address_space space;
    struct copier copier;

    /*
     * A client does one thing at a time: a request, or a cascade. So nothing is destroyed under a
     * worker, and no object needs pinning. Others leave word here and schedule `attention`.
     */
    struct task attention;
    struct list lost_contexts; /* their device is gone */
    bool leaving;
    struct error disconnect_reason; /* why it is leaving, if not by its own choice */
    int disconnect_code;
};

/* In order of id. */
extern struct list clients;

/* Fills in a zeroed client whose identity and account are set, and charges the connection. */
int client_admit(struct client *client, struct error *error);
/* For an admitted client with no objects, and no access to its memory under way. */
void client_retire(struct client *client);
void client_set_command(struct client *client, const void *claimed, size_t length);
/* Asks the server to disconnect it. `code` is a positive errno, or 0 with no reason. */
void client_disconnect(struct client *client, int code, const char *reason);
/* After a reload. */
void clients_update_quotas(void);

int client_charge(struct client *client, enum resource resource, uint64_t amount,
                  struct error *error);
/* Whether the descriptor that has just been charged to its account is within the limits. */
int client_check_descriptors(struct client *client, struct error *error);
int client_reserve_handle(struct client *client, struct error *error);

/* Root or the daemon's own user, on the main socket. */
bool client_administers(const struct client *client);
bool client_sees_everyone(const struct client *client);
bool client_sees(const struct client *client, const struct account *account);

/* Reads /proc/PID/NAME as a string, and returns its length or -1. */
ssize_t read_process_file(pid_t pid, const char *name, char *text, size_t size);
