#include "daemon/core/description.h"

#include "daemon/core/context.h"
#include "proto/names.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

static void add_use(Verbsd__Object *message, uint64_t handle)
{
    for (size_t i = 0; i < message->n_uses; i++)
        if (message->uses[i] == handle)
            return;
    if (message->n_uses < DESCRIPTION_MAX_USES)
        message->uses[message->n_uses++] = handle;
}

void describe_object(const struct object *object, struct description *description)
{
    Verbsd__Object *message = &description->message;

    verbsd__object__init(message);
    description->text_used = 0;
    message->handle = object->handle;
    message->kind = (Verbsd__Kind)object->class->kind;
    message->owner = object->owner.to ? object->owner.to->handle : 0;
    message->uses = description->uses;
    message->details = description->detail_pointers;
    if (object->context)
        message->device = object->context->use->device;
    for (uint32_t i = 0; i < object->use_count; i++)
        if (object->uses[i].to)
            add_use(message, object->uses[i].to->handle);
    if (object->class->describe)
        object->class->describe(object, description);
}

void describe_client(const struct client *client, Verbsd__Client *message)
{
    verbsd__client__init(message);
    message->id = client->id;
    message->pid = client->pid;
    message->uid = client->identity.uid;
    if (client->identity.tenant)
        message->tenant = (char *)client->identity.tenant;
    message->command = (char *)client->command;
    message->objects = client->object_count;
    message->leaving = client->leaving;
}

size_t describe_counts(const uint64_t counts[KIND_COUNT], struct kind_counts *field)
{
    size_t used = 0;

    for (unsigned kind = 0; kind < KIND_COUNT; kind++) {
        Verbsd__KindCount *count = &field->counts[used];

        if (!counts[kind])
            continue;
        verbsd__kind_count__init(count);
        count->kind = (Verbsd__Kind)kind;
        count->count = counts[kind];
        field->pointers[used++] = count;
    }
    return used;
}

void description_format(const struct description *description, char *text, size_t size)
{
    const Verbsd__Object *message = &description->message;
    size_t used = snprintf(text, size, "%s %#" PRIx64 "%s%s", kind_name(message->kind),
                           message->handle, *message->device ? " on " : "", message->device);

    for (size_t i = 0; i < message->n_details && used < size; i++) {
        const Verbsd__Detail *detail = message->details[i];

        if (detail->value_case == VERBSD__DETAIL__VALUE_TEXT)
            used += snprintf(text + used, size - used, " %s=%s", detail->name, detail->text);
        else if (detail->value_case == VERBSD__DETAIL__VALUE_HEX)
            used += snprintf(text + used, size - used, " %s=%#" PRIx64, detail->name, detail->hex);
        else
            used +=
                snprintf(text + used, size - used, " %s=%" PRIu64, detail->name, detail->number);
    }
}

static Verbsd__Detail *add_detail(struct description *description, const char *name,
                                  Verbsd__Detail__ValueCase type)
{
    size_t index = description->message.n_details++;
    Verbsd__Detail *detail = &description->details[index];

    assert(index < DESCRIPTION_MAX_DETAILS);
    verbsd__detail__init(detail);
    detail->name = (char *)name;
    detail->value_case = type;
    description->detail_pointers[index] = detail;
    return detail;
}

void detail_text(struct description *description, const char *name, const char *value)
{
    char *copy = description->text + description->text_used;
    size_t size = strlen(value) + 1;

    if (!range_fits(description->text_used, size, sizeof(description->text)))
        return;
    description->text_used += size;
    add_detail(description, name, VERBSD__DETAIL__VALUE_TEXT)->text = memcpy(copy, value, size);
}

void detail_number(struct description *description, const char *name, uint64_t value)
{
    add_detail(description, name, VERBSD__DETAIL__VALUE_NUMBER)->number = value;
}

void detail_hex(struct description *description, const char *name, uint64_t value)
{
    add_detail(description, name, VERBSD__DETAIL__VALUE_HEX)->hex = value;
}
