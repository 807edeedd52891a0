#include "daemon/warnings.h"

#include "daemon/core/devices.h"

#include <string.h>

struct host {
    struct device_list devices;
    bool scanned, scan_failed;
};

static bool device_exists(const char *name, void *data)
{
    struct host *host = data;
    struct error unused;

    if (strcmp(name, "soft0") == 0)
        return true;
    if (!host->scanned)
        host->scan_failed = device_list_scan(&host->devices, &unused) < 0;
    host->scanned = true;
    for (int i = 0; i < host->devices.host_count; i++)
        if (strcmp(host->devices.host[i]->name, name) == 0)
            return true;
    return host->scan_failed; /* Then nothing says that it does not. */
}

static void log_warning(const char *warning, void *unused)
{
    log_write(LOG_WARNING, NULL, "%s", warning);
}

void warnings_log(const struct config *config)
{
    struct host host = {0};

    config_visit_warnings(config, device_exists, log_warning, &host);
    device_list_free(&host.devices, NULL);
}
