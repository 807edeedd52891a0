#include "tests/faults/control.h"

#include <err.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SITE_SIZE 32
#define PAUSE_STEP_US 1000

static struct control {
    _Atomic uint32_t class;
    _Atomic int32_t countdown; /* the call that finds it 0 fails */
    _Atomic uint32_t persists; /* and so does each one after it */
    _Atomic uint32_t strikes;
    _Atomic uint32_t holding, held;
    char first_struck[SITE_SIZE], site_to_hold[SITE_SIZE];
} * control;

__attribute__((constructor)) static void map_control(void)
{
    const char *path = getenv("VERBSD_FAULTS");
    int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    void *page = mmap(NULL, sizeof(*control), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    if (page == MAP_FAILED)
        errx(EXIT_FAILURE, "$VERBSD_FAULTS must name the control file");
    close(fd);
    control = page;
}

bool fault_strikes(enum fault_class class, const char *site)
{
    int32_t left;

    if (!control || control->class != class)
        return false;
    left = control->countdown--;
    if (left > 0 || (left < 0 && !control->persists))
        return false;
    if (left == 0)
        snprintf(control->first_struck, SITE_SIZE, "%s", site);
    control->strikes++;
    return true;
}

void fault_pause(const char *site)
{
    if (!control->holding || gettid() == getpid() || strcmp(site, control->site_to_hold) != 0)
        return;
    control->held++;
    while (control->holding)
        usleep(PAUSE_STEP_US);
    control->held--;
}
