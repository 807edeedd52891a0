#include "daemon/reload.h"

#include "daemon/core/client.h"
#include "daemon/core/settings.h"
#include "daemon/server/listener.h"
#include "daemon/service.h"

static struct {
    const char *path;
    struct crew crew;
    struct job job;
    struct config *config;
    struct error error;
    int result;
    bool running, requested_again, stopped;
} reload;

/* On a worker, since names may be looked up over the network. */
static void load(struct job *job)
{
    reload.config = NULL;
    reload.result = config_load(reload.path, &reload.config, &reload.error);
}

static void apply(void)
{
    if (reload.result == 0)
        reload.result = listeners_update(reload.config, &reload.error);
    if (reload.result < 0) {
        log_write(LOG_ERR, NULL, "reload failed, keeping the old settings: %s", reload.error.text);
        service_reloaded(reload.error.text);
        return;
    }
    settings_adopt(reload.config);
    reload.config = NULL;
    clients_update_quotas();
    log_write(LOG_NOTICE, NULL, "reloaded the configuration");
    service_reloaded(NULL);
}

static void on_loaded(struct job *job)
{
    if (!reload.stopped)
        apply();
    if (reload.config)
        config_free(reload.config);
    reload.running = false;
    if (reload.requested_again)
        reload_request();
}

void reload_prepare(const char *path)
{
    reload.path = path;
    crew_init(&reload.crew);
}

void reload_request(void)
{
    reload.requested_again = reload.running;
    if (reload.running || reload.stopped)
        return;
    reload.running = true;
    service_reloading();
    reload.job = (struct job){.work = load, .done = on_loaded};
    crew_submit(&reload.crew, &reload.job);
}

void reload_stop(void)
{
    reload.stopped = true;
}
