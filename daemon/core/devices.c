#include "daemon/core/devices.h"

#include "daemon/core/settings.h"

#include <stdlib.h>

/* Made even while it is not offered, since a reload can change that. */
static struct device *built_in;

int devices_start(void)
{
    built_in = soft_device_new();
    return built_in ? 0 : -ENOMEM;
}

void devices_stop(void)
{
    if (built_in)
        built_in->ops->release(built_in);
    built_in = NULL;
}

bool devices_need_scan(void)
{
    return settings_soft_mode() != SOFT_ONLY;
}

int device_list_scan(struct device_list *list, struct error *error)
{
    int count = ibverbs_scan(&list->host, error);

    if (count < 0) {
        *list = (struct device_list){0};
        return count;
    }
    list->host_count = count;
    return 0;
}

static bool offers_built_in(const struct device_list *list)
{
    enum soft_mode mode = settings_soft_mode();

    for (int i = 0; mode == SOFT_AUTO && i < list->host_count; i++)
        if (!list->host[i]->unsupported)
            return false;
    return mode != SOFT_OFF;
}

static struct device *device_at(const struct device_list *list, int position)
{
    if (position < list->host_count)
        return list->host[position];
    return position == list->host_count && offers_built_in(list) ? built_in : NULL;
}

struct device *device_list_next(const struct device_list *list, const struct client *client,
                                int *position)
{
    struct device *device;

    while ((device = device_at(list, (*position)++)))
        if (config_allows_device(settings(), &client->identity, device->name))
            break;
    return device;
}

void device_list_free(struct device_list *list, const struct device *kept)
{
    for (int i = 0; i < list->host_count; i++)
        if (list->host[i] != kept)
            device_release(list->host[i]);
    free(list->host);
    *list = (struct device_list){0};
}

void device_release(struct device *device)
{
    if (device != built_in)
        device->ops->release(device);
}

enum device_progress devices_progress(uint64_t now_ns, uint64_t *deadline_ns)
{
    return built_in->ops->progress(built_in, now_ns, deadline_ns);
}
