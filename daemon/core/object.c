#include "daemon/core/object.h"

#include "proto/names.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define ORDER(KIND, name, label, on_device, order, ...) [KIND_##KIND] = DESTROY_##order,

static void edge_connect(struct edge *edge, struct object *from, struct object *to)
{
    static const enum destroy_order orders[KIND_COUNT] = {KINDS(ORDER)};

    list_remove(&edge->link);
    edge->from = from;
    edge->to = to;
    if (!to)
        return;
    if (orders[from->class->kind] == DESTROY_FIRST)
        list_prepend(&to->early_dependants, &edge->link);
    else if (orders[from->class->kind] == DESTROY_EARLY)
        list_append(&to->early_dependants, &edge->link);
    else
        list_append(&to->late_dependants, &edge->link);
}

/* Charges for `object`, or for something that it is to own. */
static int charge_under(struct object *object, enum resource resource, uint64_t amount,
                        struct error *error)
{
    int result = client_charge(object->client, resource, amount, error);

    if (result < 0 && object->device_use)
        object->device_use->refusals++;
    return result;
}

void object_init_root(struct object *root, struct client *client)
{
    static const struct object_class root_class = {.kind = KIND_NONE};

    *root = (struct object){.class = &root_class, .client = client};
    list_init(&root->early_dependants);
    list_init(&root->late_dependants);
    client->root = root;
}

int object_new(const struct object_class *class, struct object *owner, void *result,
               struct error *error)
{
    struct client *client = owner->client;
    struct object *object;
    int status = client_reserve_handle(client, error);

    if (status < 0 || (status = charge_under(owner, (enum resource) class->kind, 1, error)) < 0)
        return status;
    object = calloc(1, class->size);
    if (!object) {
        account_refund(client->account, (enum resource) class->kind, 1);
        return refuse_no_memory(error);
    }
    object->class = class;
    object->client = client;
    object->context = owner->context;
    object->device_use = owner->device_use;
    object->handle = handle_table_add(&client->handles, class->kind, object);
    list_init(&object->early_dependants);
    list_init(&object->late_dependants);
    edge_connect(&object->owner, object, owner);
    client->object_count++;
    if (object->device_use)
        object->device_use->objects[class->kind]++;
    memcpy(result, &object, sizeof(void *));
    return 0;
}

void object_move(struct object *object, struct object *owner)
{
    edge_connect(&object->owner, object, owner);
}

void object_unlink(struct object *object)
{
    edge_connect(&object->owner, object, NULL);
    for (uint32_t i = 0; i < object->use_count; i++)
        object_use(object, i, NULL);
}

void object_free(struct object *object)
{
    struct client *client = object->client;

    assert(!object_first_dependant(object));
    object_unlink(object);
    if (object->class->release)
        object->class->release(object);
    for (enum resource i = OBJECT_FIRST_CHARGE; i <= OBJECT_LAST_CHARGE; i++)
        object_refund(object, i, object->charges[i - OBJECT_FIRST_CHARGE]);
    account_refund(client->account, (enum resource)object->class->kind, 1);
    if (object->device_use)
        object->device_use->objects[object->class->kind]--;
    client->object_count--;
    handle_table_remove(&client->handles, object->handle);
    free(object);
}

int object_charge(struct object *object, enum resource resource, uint64_t amount,
                  struct error *error)
{
    int result = amount ? charge_under(object, resource, amount, error) : 0;

    if (result < 0)
        return result;
    object->charges[resource - OBJECT_FIRST_CHARGE] += amount;
    if (resource == RESOURCE_REGISTERED_BYTES) {
        object->client->registered_bytes += amount;
        object->device_use->registered_bytes += amount;
    }
    return 0;
}

void object_refund(struct object *object, enum resource resource, uint64_t amount)
{
    if (!amount)
        return;
    account_refund(object->client->account, resource, amount);
    object->charges[resource - OBJECT_FIRST_CHARGE] -= amount;
    if (resource == RESOURCE_REGISTERED_BYTES) {
        object->client->registered_bytes -= amount;
        object->device_use->registered_bytes -= amount;
    }
}

void object_use(struct object *object, uint32_t index, struct object *target)
{
    edge_connect(&object->uses[index], object, target);
}

struct object *object_first_dependant(const struct object *object)
{
    if (!list_is_empty(&object->early_dependants))
        return list_first(&object->early_dependants, struct edge, link)->from;
    if (!list_is_empty(&object->late_dependants))
        return list_first(&object->late_dependants, struct edge, link)->from;
    return NULL;
}

void *object_lookup(const struct client *client, uint64_t handle, enum kind kind)
{
    struct object *object = handle_table_at(&client->handles, handle_slot(handle));

    if (!object || object->handle != handle || !object->visible || handle_kind(handle) != kind)
        return NULL;
    return object;
}

int object_find(const struct client *client, uint64_t handle, enum kind kind, void *result,
                struct error *error)
{
    struct object *object = object_lookup(client, handle, handle_kind(handle));

    if (!handle)
        return refuse(error, EINVAL, "the request names no %s", kind ? kind_label(kind) : "object");
    if (!object)
        return handle_table_explain(&client->handles, handle, error);
    if (kind != KIND_NONE && object->class->kind != kind)
        return refuse(error, EINVAL, "handle %#" PRIx64 " is of the wrong kind: %s, not %s", handle,
                      kind_label(object->class->kind), kind_label(kind));
    memcpy(result, &object, sizeof(void *));
    return 0;
}

void object_describe(const struct object *object, struct description *description)
{
    description->device = object->device_use ? object->device_use->device : "";
    description->detail_count = description->text_used = 0;
    if (object->class->describe)
        object->class->describe(object, description);
}

static void add_detail(struct description *description, struct detail detail)
{
    assert(description->detail_count < DESCRIPTION_MAX_DETAILS);
    description->details[description->detail_count++] = detail;
}

void detail_text(struct description *description, const char *name, const char *value)
{
    char *copy = description->text + description->text_used;
    size_t size = strlen(value) + 1;

    if (!range_fits(description->text_used, size, sizeof(description->text)))
        return;
    description->text_used += size;
    add_detail(description, (struct detail){.name = name, .text = memcpy(copy, value, size)});
}

void detail_number(struct description *description, const char *name, uint64_t value)
{
    add_detail(description, (struct detail){.name = name, .number = value});
}

void detail_hex(struct description *description, const char *name, uint64_t value)
{
    add_detail(description, (struct detail){.name = name, .number = value, .is_hex = true});
}
