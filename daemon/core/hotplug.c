#include "daemon/core/hotplug.h"

#include "daemon/core/devices.h"
#include "daemon/device/cm.h"

#define DEVICE_NODES "/dev/infiniband"

static struct list followed = LIST_INITIALIZER(followed);
static uint64_t last_serial;
static bool follows_rdmacm; /* which never lets go of a device by itself */
static uv_fs_event_t monitor;
static struct crew crew;

static struct {
    struct job job;
    struct device_list devices;
    uint64_t last_serial; /* later contexts may be on devices that it did not see */
    int result;
    bool running, outdated;
} scan;

static void start_scan(void);

static bool is_listed(const struct device *device)
{
    for (int i = 0; i < scan.devices.host_count; i++) {
        const struct device *listed = scan.devices.host[i];

        if (listed->kernel_index == device->kernel_index && listed->guid == device->guid)
            return true;
    }
    return false;
}

static void run_scan(struct job *job)
{
    struct error unused;

    scan.result = device_list_scan(&scan.devices, &unused);
    rdmacm_release_removed_devices();
}

static void on_scanned(struct job *job)
{
    list_for_each (context, &followed, struct context, host_link)
        if (scan.result == 0 && context->host_serial <= scan.last_serial &&
            !is_listed(context->device))
            context_lose(context);
    device_list_free(&scan.devices, NULL);
    scan.running = false;
    if (scan.outdated)
        start_scan();
}

static void start_scan(void)
{
    scan.outdated = scan.running;
    if (scan.running || (list_is_empty(&followed) && !follows_rdmacm))
        return;
    scan.running = true;
    scan.last_serial = last_serial;
    scan.job = (struct job){.work = run_scan, .done = on_scanned};
    crew_submit(&crew, &scan.job);
}

static void on_change(uv_fs_event_t *handle, const char *name, int events, int status)
{
    if (events & UV_RENAME)
        start_scan();
}

static void start_monitor(void)
{
    if (!last_serial && !follows_rdmacm) {
        crew_init(&crew);
        uv_fs_event_init(uv_default_loop(), &monitor);
    }
    /* The folder goes with the last device, and its watch with it. */
    if (list_is_empty(&followed))
        uv_fs_event_stop(&monitor);
    if (!uv_is_active((uv_handle_t *)&monitor))
        uv_fs_event_start(&monitor, on_change, DEVICE_NODES, 0);
}

void hotplug_follow_rdmacm(void)
{
    start_monitor();
    follows_rdmacm = true;
}

void hotplug_follow(struct context *context)
{
    start_monitor();
    context->host_serial = ++last_serial;
    list_append(&followed, &context->host_link);
}
