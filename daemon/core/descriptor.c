#include "daemon/core/descriptor.h"

#include "daemon/base/interrupt.h"

#include <stdlib.h>
#include <unistd.h>

static void close_descriptor(struct job *job)
{
    close_without_lingering(container_of(job, struct descriptor, job)->fd);
}

static void free_descriptor(struct job *job)
{
    struct descriptor *descriptor = container_of(job, struct descriptor, job);

    account_refund(descriptor->account, RESOURCE_DESCRIPTORS, 1);
    free(descriptor);
}

struct descriptor *descriptor_adopt(struct account *account, int fd)
{
    struct descriptor *descriptor = malloc(sizeof(*descriptor));

    if (!descriptor) {
        close_without_lingering(fd);
        return NULL;
    }
    *descriptor = (struct descriptor){
        .job = {.work = close_descriptor, .done = free_descriptor},
        .account = account,
        .fd = fd,
    };
    account_overdraw(account, RESOURCE_DESCRIPTORS, 1);
    return descriptor;
}

void descriptor_release(struct descriptor *descriptor)
{
    if (descriptor)
        crew_submit(&descriptor->account->crew, &descriptor->job);
}

void descriptor_release_now(struct descriptor *descriptor)
{
    close(descriptor->fd);
    free_descriptor(&descriptor->job);
}
