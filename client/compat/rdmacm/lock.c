#include "client/compat/rdmacm/lock.h"

#include <pthread.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static _Thread_local int cancel_state;

/* The lock is not taken before fork(): it is held around calls that take libverbsd's locks. */
static void reset_in_child(void)
{
    pthread_mutex_init(&mutex, NULL);
    pthread_cond_init(&changed, NULL);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, reset_in_child);
}

void cm_lock(void)
{
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&mutex);
}

void cm_unlock(void)
{
    pthread_mutex_unlock(&mutex);
    pthread_setcancelstate(cancel_state, NULL);
}

void cm_wait(void)
{
    pthread_cond_wait(&changed, &mutex);
}

void cm_wake(void)
{
    pthread_cond_broadcast(&changed);
}
