#include "daemon/base/interrupt.h"

#include "util/macros.h"

#include <errno.h>
#include <signal.h>
#include <unistd.h>

#define INTERRUPT_SIGNAL SIGURG
#define INTERRUPT_PERIOD_NS NS_PER_MS

/* glibc lacks the name that the manual page gives. */
#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

static void on_interrupt(int number)
{
    /* An ignored signal would interrupt nothing. */
}

void interrupts_prepare(void)
{
    struct sigaction action = {.sa_handler = on_interrupt, .sa_flags = SA_RESTART};
    sigset_t set;

    sigaction(INTERRUPT_SIGNAL, &action, NULL);
    sigemptyset(&set);
    sigaddset(&set, INTERRUPT_SIGNAL);
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

struct interrupter interrupter_start(void)
{
    static const struct itimerspec period = {{0, INTERRUPT_PERIOD_NS}, {0, INTERRUPT_PERIOD_NS}};
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = INTERRUPT_SIGNAL};
    struct interrupter interrupter = {0};

    event.sigev_notify_thread_id = gettid();
    interrupter.running = timer_create(CLOCK_MONOTONIC, &event, &interrupter.timer) == 0;
    if (interrupter.running)
        timer_settime(interrupter.timer, 0, &period, NULL);
    return interrupter;
}

void interrupter_stop(struct interrupter interrupter)
{
    int saved = errno;

    if (interrupter.running)
        timer_delete(interrupter.timer);
    errno = saved;
}

void close_without_lingering(int fd)
{
    struct interrupter interrupter = interrupter_start();

    close(fd);
    interrupter_stop(interrupter);
}
