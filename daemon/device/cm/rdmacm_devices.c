#include "daemon/device/cm/rdmacm_devices.h"

#include "daemon/device/cm.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_context **held; /* from rdma_get_devices() */

static bool is_listed(struct ibv_device **listed, const struct ibv_context *context)
{
    /* libibverbs gives the same struct for a device for as long as anyone refers to it. */
    while (*listed && *listed != context->device)
        listed++;
    return *listed != NULL;
}

/* The descriptors stay open, as /dev/null, since librdmacm may yet close them. */
static void cut_off(const struct ibv_context *context)
{
    int null = open("/dev/null", O_RDONLY | O_CLOEXEC);

    if (null < 0)
        return;
    dup3(null, context->cmd_fd, O_CLOEXEC);
    dup3(null, context->async_fd, O_CLOEXEC);
    close(null);
}

/* Needs the lock. Returns whether the host has a device that is not held. */
static bool cut_off_removed(void)
{
    int unheld = 0;
    struct ibv_device **listed = ibv_get_device_list(&unheld);

    if (!listed)
        return !held;
    for (struct ibv_context **context = held; context && *context; context++) {
        if (is_listed(listed, *context))
            unheld--;
        else
            cut_off(*context);
    }
    ibv_free_device_list(listed);
    return unheld > 0 || !held;
}

int rdmacm_hold_devices(struct error *error)
{
    int result = 0;

    pthread_mutex_lock(&lock);
    if (cut_off_removed()) {
        struct ibv_context **fresh = rdma_get_devices(NULL);

        if (!fresh)
            result = refuse(error, ENODEV, "librdmacm finds no device: %s", strerror(errno));
        else if (held)
            rdma_free_devices(held);
        if (fresh)
            held = fresh;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

void rdmacm_release_removed_devices(void)
{
    pthread_mutex_lock(&lock);
    if (held)
        cut_off_removed();
    pthread_mutex_unlock(&lock);
}
