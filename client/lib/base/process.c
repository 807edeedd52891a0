#include "client/lib/base/process.h"

#include "client/lib/base/error.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int holder_cancel_state;
static struct list sockets = LIST_INITIALIZER(sockets);
static _Atomic uint64_t *current_token;
static uint64_t last_token;

void process_lock(void)
{
    int cancel_state;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&lock);
    holder_cancel_state = cancel_state;
}

void process_unlock(void)
{
    int cancel_state = holder_cancel_state;

    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state, NULL);
}

int process_avoid_standard_streams(int fd)
{
    int moved, error;

    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    error = errno;
    close(fd);
    errno = error;
    return moved;
}

static void close_socket(struct process_socket *socket)
{
    list_remove(&socket->link);
    if (socket->fd >= 0)
        close(socket->fd);
    socket->fd = -1;
}

static void enter_child(void)
{
    if (current_token)
        atomic_store(current_token, 0);
    while (!list_is_empty(&sockets))
        close_socket(list_first(&sockets, struct process_socket, link));
    process_unlock();
}

/* Registered early, so that fork() takes this lock after those that callers hold around it. */
__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(process_lock, process_unlock, enter_child);
}

/* Gives this process a token that none of its ancestors had. */
static int claim_token(void)
{
    if (!current_token) {
        void *page = mmap(NULL, sizeof(*current_token), PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

        if (page == MAP_FAILED)
            return fail_errno("cannot map a page");
        /* This covers clone() and _Fork(), which run no handlers. */
        madvise(page, sizeof(*current_token), MADV_WIPEONFORK);
        current_token = page;
    }
    if (!atomic_load(current_token))
        atomic_store(current_token, ++last_token);
    return 0;
}

static int open_socket(struct process_socket *opened)
{
    int error = claim_token();

    if (error)
        return error;
    opened->fd = process_avoid_standard_streams(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (opened->fd < 0)
        return fail_errno("cannot make a socket");
    opened->current_token = current_token;
    opened->token = last_token;
    list_append(&sockets, &opened->link);
    return 0;
}

int process_socket_open(struct process_socket *socket)
{
    int error;

    process_lock();
    error = open_socket(socket);
    process_unlock();
    return error;
}

void process_socket_close(struct process_socket *socket)
{
    process_lock();
    close_socket(socket);
    process_unlock();
}
