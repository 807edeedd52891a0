#include "daemon/device/soft/context.h"

#include <stdlib.h>

/* What lets a context find the objects that are left when it closes. */
struct object_header {
    struct list link;
    max_align_t object[];
};

static const struct {
    const char *plural;
    uint32_t limit;
} kinds[SOFT_KIND_COUNT] = {
    [SOFT_QP] = {"QPs", SOFT_MAX_QP},
    [SOFT_SRQ] = {"SRQs", SOFT_MAX_SRQ},
    [SOFT_MW] = {"memory windows", SOFT_MAX_MW},
    [SOFT_MR] = {"memory regions", SOFT_MAX_MR},
    [SOFT_AH] = {"address handles", SOFT_MAX_AH},
    [SOFT_CQ] = {"CQs", SOFT_MAX_CQ},
    [SOFT_XRCD] = {"XRC domains", SOFT_MAX_XRCD},
    [SOFT_PD] = {"PDs", SOFT_MAX_PD},
};

static struct soft_owner *find_or_add_owner(struct soft_device *device, uint64_t id)
{
    list_for_each (known, &device->owners, struct soft_owner, link) {
        if (known->id == id)
            return known;
    }

    struct soft_owner *owner = calloc(1, sizeof(*owner));

    if (!owner)
        return NULL;
    owner->id = id;
    list_init(&owner->ready_qps);
    list_append(&device->owners, &owner->link);
    return owner;
}

int soft_open_context(struct device *device, uint64_t owner, const struct device_host *host,
                      void *user, struct device_context **context, struct error *error)
{
    struct soft_context *opened = calloc(1, sizeof(*opened));

    if (opened)
        opened->owner = find_or_add_owner(container_of(device, struct soft_device, base), owner);
    if (!opened || !opened->owner) {
        free(opened);
        return refuse_no_memory(error);
    }
    opened->owner->context_count++;
    opened->base = (struct device_context){.device = device, .host = host, .user = user};
    for (unsigned kind = 0; kind < SOFT_KIND_COUNT; kind++)
        list_init(&opened->objects[kind]);
    *context = &opened->base;
    return 0;
}

void soft_context_free(struct device_context *context)
{
    struct soft_owner *owner = soft_owner_of(context);

    if (--owner->context_count == 0) {
        list_remove(&owner->link);
        free(owner);
    }
    free(container_of(context, struct soft_context, base));
}

static struct list *objects_of(struct device_context *context, enum soft_kind kind)
{
    return &container_of(context, struct soft_context, base)->objects[kind];
}

void *soft_object_new(struct device_context *context, enum soft_kind kind, size_t size,
                      struct error *error)
{
    uint32_t *count = &soft_device_of(context)->object_counts[kind];

    if (*count == kinds[kind].limit) {
        error_format(error, "soft0 already has its maximum of %u %s", *count, kinds[kind].plural);
        return NULL;
    }

    struct object_header *header = calloc(1, sizeof(*header) + size);

    if (!header) {
        (void)refuse_no_memory(error);
        return NULL;
    }
    (*count)++;
    list_append(objects_of(context, kind), &header->link);
    return header->object;
}

void soft_object_free(struct device_context *context, enum soft_kind kind, void *object)
{
    struct object_header *header = container_of(object, struct object_header, object);

    soft_device_of(context)->object_counts[kind]--;
    list_remove(&header->link);
    free(header);
}

void *soft_object_any(struct device_context *context, enum soft_kind kind)
{
    struct list *objects = objects_of(context, kind);

    return list_is_empty(objects) ? NULL : list_first(objects, struct object_header, link)->object;
}

void soft_raise_event(struct device_context *context, enum ibv_event_type type, void *user,
                      const char *reason)
{
    struct device_event event = {.type = type, .user = user, .reason = reason};

    context->host->async_event(context->user, &event);
}
