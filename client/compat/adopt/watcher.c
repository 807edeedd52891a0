#include "client/compat/adopt/watcher.h"

#include "client/compat/adopt/discard.h"
#include "client/compat/adopt/quiet.h"
#include "client/compat/adopt/system.h"

#include <pthread.h>
#include <sys/prctl.h>

#define RETRY_DELAY_NS (10 * NS_PER_MS)

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic bool tried;

static int handle_reports(void *unused)
{
    discard_handle_reports();
    return 0;
}

/* Never takes store_lock: a fork holds that while it waits for an allocator that is discarding. */
static void *watch(void *unused)
{
    system_call(SYS_prctl, PR_SET_NAME, "verbsd-discards");
    while (discard_await_report())
        if (quiet_run(handle_reports, NULL) < 0)
            system_sleep(RETRY_DELAY_NS);
    return NULL;
}

bool watcher_is_untried(void)
{
    return !tried;
}

void watcher_start(void)
{
    sigset_t all, previous;
    pthread_t thread;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_mutex_lock(&start_lock);
    if (!tried && discard_open_reports()) {
        if (pthread_create(&thread, NULL, watch, NULL) == 0)
            pthread_detach(thread);
        else
            discard_close_reports();
    }
    tried = true;
    pthread_mutex_unlock(&start_lock);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

void watcher_forget(void)
{
    discard_close_reports();
    pthread_mutex_init(&start_lock, NULL);
    tried = false;
}
