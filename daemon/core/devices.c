#include "daemon/core/devices.h"

#include "daemon/core/settings.h"
#include "daemon/device/cm.h"

#include <assert.h>
#include <stdlib.h>

#define MAX_SOFTWARE_DEVICES 8

/* Made even while they are not offered, since a reload can change that. */
static struct device *software[MAX_SOFTWARE_DEVICES];
static int software_count;

/* Takes the result of a constructor, and keeps the device until devices_stop(). */
static int register_device(struct device *device)
{
    if (!device)
        return -ENOMEM;
    assert(software_count < MAX_SOFTWARE_DEVICES);
    software[software_count++] = device;
    return 0;
}

int devices_start(void)
{
    return register_device(soft_device_new(0));
}

void devices_stop(void)
{
    while (software_count > 0) {
        struct device *device = software[--software_count];

        device->ops->release(device);
    }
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
    for (int i = 0; i < count; i++)
        if (list->host[i]->transport_type == IBV_TRANSPORT_IB && !list->host[i]->unsupported)
            list->host[i]->cm = &rdmacm_ops;
    return 0;
}

static bool offers_software(const struct device_list *list)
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
    position -= list->host_count;
    return position < software_count && offers_software(list) ? software[position] : NULL;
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
    if (!device->is_software)
        device->ops->release(device);
}
