#include "client/compat/ibverbs/connection.h"

#include <ctype.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <verbsd_options.h>
#include <verbsd_private.h>

#define STALL_MS 3000
#define MAX_REPORTS 32

struct shared_file {
    struct list link;
    uint64_t file_id, buffer_id;
};

/* Guards `current` and every connection's files. */
static pthread_mutex_t connection_lock = PTHREAD_MUTEX_INITIALIZER;
static struct connection *current;
/* Keeps a forked child's copy of it in sight of leak checkers. */
static __attribute__((used)) struct connection *volatile inherited;

/* FNV-1a over the words that have no digit in them. Never 0. */
static uint64_t hash_words(const char *text)
{
    uint64_t hash = UINT64_C(0xcbf29ce484222325), before_word = hash;
    bool has_digit = false;

    for (;; text++) {
        if (*text && *text != ' ') {
            has_digit = has_digit || isdigit((unsigned char)*text);
            hash = (hash ^ (unsigned char)*text) * UINT64_C(0x100000001b3);
            continue;
        }
        if (has_digit)
            hash = before_word;
        if (!*text)
            return hash | 1;
        before_word = hash;
        has_digit = false;
    }
}

void verbsd_compat_report(const char *sentence)
{
    static _Atomic uint64_t reported[MAX_REPORTS];
    uint64_t hash = hash_words(sentence);

    for (size_t i = 0; i < MAX_REPORTS; i++) {
        uint64_t found = 0;

        if (atomic_compare_exchange_strong(&reported[i], &found, hash))
            fprintf(stderr, "verbsd: %s\n", sentence);
        if (found == 0 || found == hash)
            return;
    }
}

int verbsd_compat_errno(int result)
{
    int error = -result;

    if (result >= 0)
        return 0;
    if (result == -EDQUOT || is_disconnected(result))
        verbsd_compat_report(verbsd_last_error());

    if (result == -EDQUOT)
        error = ENOMEM;
    else if (result == -ENOTCONN || result == -ESTALE)
        error = EIO; /* As after a device is unplugged. */
    else if (result == -ECHILD)
        error = EACCES;
    errno = error;
    return error;
}

/* The lock is not taken before fork(): it is held around calls that take libverbsd's locks. */
static void leave_to_parent(void)
{
    pthread_mutex_init(&connection_lock, NULL);
    if (current)
        inherited = current;
    current = NULL;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, leave_to_parent);
}

/* A card would carry out the last posted work before the process and its memory are gone. */
__attribute__((destructor)) static void finish_posted_work(void)
{
    if (current && current->has_ranges)
        verbsd_finish_posted(current->verbsd, STALL_MS);
}

static void report_stall(const char *sentence, void *unused)
{
    verbsd_compat_report(sentence);
}

static int connect_current(void)
{
    static const struct verbsd_options options = {
        .flags = VERBSD_FREE_ON_POLL, .stall_ms = STALL_MS, .on_stall = report_stall};
    struct connection *connection = calloc(1, sizeof(*connection));
    int result;

    if (!connection)
        return -ENOMEM;
    result = verbsd_connect_with(NULL, &options, &connection->verbsd);
    if (result < 0) {
        verbsd_compat_report(verbsd_last_error());
        free(connection);
        return result;
    }
    connection->references = 1;
    list_init(&connection->files);
    current = connection;
    return 0;
}

int connection_get(struct connection **connection)
{
    int result = 0, cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&connection_lock);
    if (!current)
        result = connect_current();
    if (current)
        current->references++;
    *connection = current;
    pthread_mutex_unlock(&connection_lock);
    pthread_setcancelstate(cancel_state, NULL);
    return result;
}

void connection_put(struct connection *connection)
{
    if (--connection->references > 0)
        return;
    verbsd_disconnect(connection->verbsd);
    list_for_each_safe (file, &connection->files, struct shared_file, link)
        free(file);
    free(connection);
}

void connection_retire(struct connection *connection)
{
    pthread_mutex_lock(&connection_lock);
    if (current == connection) {
        current = NULL;
        connection->references--; /* The caller still has one. */
    }
    pthread_mutex_unlock(&connection_lock);
}

static int share_file_locked(struct connection *connection, const struct remap_extent *extent,
                             uint64_t *buffer_id)
{
    struct shared_file *shared;
    verbsd_buffer buffer;
    int result;

    list_for_each (file, &connection->files, struct shared_file, link) {
        if (file->file_id == extent->file_id) {
            *buffer_id = file->buffer_id;
            return 0;
        }
    }
    shared = malloc(sizeof(*shared));
    if (!shared)
        return -ENOMEM;
    result = verbsd_share_buffer(connection->verbsd, extent->fd, &buffer);
    if (result < 0) {
        free(shared);
        return result;
    }
    *shared = (struct shared_file){.file_id = extent->file_id, .buffer_id = buffer.id};
    list_prepend(&connection->files, &shared->link);
    *buffer_id = buffer.id;
    return 0;
}

int connection_share_file(struct connection *connection, const struct remap_extent *extent,
                          uint64_t *buffer_id)
{
    int result;

    pthread_mutex_lock(&connection_lock);
    result = share_file_locked(connection, extent, buffer_id);
    pthread_mutex_unlock(&connection_lock);
    return result;
}

struct verbsd *verbsd_compat_connection(void)
{
    struct connection *connection;
    int result = connection_get(&connection);

    return result < 0 ? as_null(result) : connection->verbsd;
}
