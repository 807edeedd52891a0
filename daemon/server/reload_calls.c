#include "daemon/server/reload_calls.h"

#include "daemon/base/text.h"

#include <string.h>

/* Calls, by the link of the job that they have no other use for. */
static struct list waiting = LIST_INITIALIZER(waiting), begun = LIST_INITIALIZER(begun);
static void (*start_reload)(void);

void reload_calls_prepare(void (*request_reload)(void))
{
    start_reload = request_reload;
}

void reload_calls_begin(void)
{
    while (!list_is_empty(&waiting))
        list_append(&begun, list_shift(&waiting));
}

void reload_calls_answer(int result, const char *failure)
{
    while (!list_is_empty(&begun)) {
        struct call *call = container_of(list_shift(&begun), struct call, job.link);

        if (result < 0)
            text_escape(call->error.text, sizeof(call->error.text), failure, strlen(failure));
        call->complete(call, result);
    }
}

int serve_reload(struct call *call, const Verbsd__Empty *request)
{
    if (!client_administers(call->client))
        return refuse(&call->error, EPERM,
                      "only root and the daemon's own user may reload, on the main socket");
    if (!start_reload)
        return refuse(&call->error, EOPNOTSUPP, "this daemon has no file to reload");
    list_append(&waiting, &call->job.link);
    start_reload();
    return PENDING;
}
