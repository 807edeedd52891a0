#include "client/cli/tree.h"

#include "client/cli/describe.h"
#include "proto/handle.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* By kind, then by index. */
static uint64_t sort_key(uint64_t handle)
{
    return (uint64_t)handle_kind(handle) << HANDLE_SLOT_BITS | handle_slot(handle);
}

static int compare_objects(const void *left, const void *right)
{
    const Verbsd__Object *a = *(void *const *)left, *b = *(void *const *)right;
    uint64_t first = sort_key(a->handle), second = sort_key(b->handle);

    return (first > second) - (first < second);
}

static void sort_objects(struct listing *objects)
{
    if (objects->count)
        qsort(objects->items, objects->count, sizeof(void *), compare_objects);
}

/*
 * Where the owner of an object is in the sorted list, or -1. The client goes on working between
 * pages, so an owner may be missing; the object then hangs from the client.
 */
static ssize_t owner_index(const struct listing *objects, size_t index)
{
    const Verbsd__Object *object = objects->items[index];
    const Verbsd__Object owner = {.handle = object->owner}, *key = &owner;
    void **found = bsearch(&key, objects->items, objects->count, sizeof(void *), compare_objects);

    if (!found || ((Verbsd__Object *)*found)->handle != object->owner)
        return -1;
    return found - objects->items;
}

struct libscols_table *tree_table_new(void)
{
    static const struct column columns[] = {
        {"NAME", SCOLS_FL_TREE}, {"PID", SCOLS_FL_RIGHT},    {"USER", 0},
        {"COMMAND", 0},          {"DETAILS", SCOLS_FL_WRAP}, {0},
    };

    return table_new(columns);
}

void tree_table_add(struct libscols_table *table, const Verbsd__Client *client,
                    struct listing *objects)
{
    struct word name = word_of("client:%" PRIu64, client->id), pid = word_of("%u", client->pid);
    struct word user = client_user_word(client), size = count_word(client->objects, "object");
    struct word summary = word_of("%s%s", client->leaving ? "leaving, " : "", size.text);
    const char *cells[] = {name.text, client->pid ? pid.text : "-", user.text, client->command,
                           summary.text};
    struct libscols_line *root = table_add(table, NULL, cells);
    struct libscols_line **lines = allocated(calloc(objects->count + 1, sizeof(void *)));

    sort_objects(objects);
    for (size_t i = 0; i < objects->count; i++) {
        const Verbsd__Object *object = objects->items[i];
        char *details = object_details(object);

        name = handle_word(object->handle);
        lines[i] = table_add(table, NULL, (const char *[]){name.text, NULL, NULL, NULL, details});
        free(details);
    }
    for (size_t i = 0; i < objects->count; i++) {
        ssize_t owner = owner_index(objects, i);

        scols_line_add_child(owner < 0 ? root : lines[owner], lines[i]);
    }
    free(lines);
}

static json_t *client_tree_json(const Verbsd__Client *client, struct listing *objects)
{
    json_t *json = client_json(client), *roots = json_array();
    json_t **nodes = allocated(calloc(objects->count + 1, sizeof(void *)));

    sort_objects(objects);
    for (size_t i = 0; i < objects->count; i++) {
        nodes[i] = object_json(objects->items[i]);
        put_json(nodes[i], "children", json_array());
    }
    for (size_t i = 0; i < objects->count; i++) {
        ssize_t owner = owner_index(objects, i);

        append_json(owner < 0 ? roots : json_object_get(nodes[owner], "children"), nodes[i]);
    }
    free(nodes);
    put_json(json, "children", roots);
    return json;
}

static void keep_device(struct listing *objects, const char *device)
{
    size_t kept = 0;

    for (size_t i = 0; i < objects->count; i++) {
        Verbsd__Object *object = objects->items[i];

        if (strcmp(object->device, device) == 0)
            objects->items[kept++] = object;
    }
    objects->count = kept;
}

/* Adds each client to `table`, or if that is NULL to `array`. */
static bool gather(struct verbsd *session, const struct arguments *arguments,
                   struct libscols_table *table, json_t *array)
{
    struct listing clients, objects;
    bool good = session_list_clients(session, arguments, &clients);

    for (size_t i = 0; good && i < clients.count; i++) {
        const Verbsd__Client *client = clients.items[i];

        good = session_list_objects(session, client->id, &objects);
        if (arguments->device)
            keep_device(&objects, arguments->device);
        if (good && (objects.count || !arguments->device)) {
            if (table)
                tree_table_add(table, client, &objects);
            else
                append_json(array, client_tree_json(client, &objects));
        }
        listing_clear(&objects);
    }
    listing_clear(&clients);
    return good;
}

static bool print_tree_json(struct verbsd *session, const struct arguments *arguments)
{
    json_t *clients = json_array();
    bool good = gather(session, arguments, NULL, clients);

    if (good)
        print_json(json_pack("{sO}", "clients", clients));
    json_decref(clients);
    return good;
}

static bool print_tree(struct verbsd *session, const struct arguments *arguments)
{
    struct libscols_table *table = tree_table_new();
    bool good = gather(session, arguments, table, NULL);

    if (!good)
        scols_table_remove_lines(table);
    else if (scols_table_is_empty(table))
        puts("No clients.");
    table_finish(table);
    return good;
}

static int run_tree(const struct arguments *arguments)
{
    struct verbsd *session = session_open(arguments->socket);
    bool good = session && (arguments->given & OPTION_JSON ? print_tree_json(session, arguments)
                                                           : print_tree(session, arguments));

    verbsd_disconnect(session);
    return good ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command tree_command = {
    .name = "tree",
    .summary = "Show clients and their objects",
    .details = "Root sees every client, a user that user's, and a tenant's socket that tenant's.\n",
    .options = OPTION_JSON | OPTION_PID | OPTION_USER | OPTION_DEVICE,
    .run = run_tree,
};
