/* How a test steers and watches the card. */
#include "tests/double/card.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int card_lock(void)
{
    return pthread_mutex_lock(&lock);
}

void card_unlock(const int *unused)
{
    pthread_mutex_unlock(&lock);
}

bool card_is_mlx4(void)
{
    const char *driver = getenv("VERBS_DOUBLE_DRIVER");

    return driver && strcmp(driver, "mlx4_core") == 0;
}

static int open_file(const char *prefix, const char *name, int flags)
{
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s%s", getenv("VERBS_DOUBLE") ?: "", prefix, name);
    return open(path, flags | O_CLOEXEC);
}

bool card_read_file(const char *prefix, const char *name, char *text, size_t size)
{
    int fd = open_file(prefix, name, O_RDONLY);
    ssize_t length;

    if (fd < 0)
        return false;
    length = read(fd, text, size - 1);
    close(fd);
    if (length > 0)
        text[length] = '\0';
    return length > 0;
}

static int read_number(const char *prefix, const char *name)
{
    char text[16];

    return card_read_file(prefix, name, text, sizeof(text)) ? (int)strtol(text, NULL, 10) : 0;
}

int card_call_with(const char *name, const char *details)
{
    int log = open_file("", "calls", O_WRONLY | O_APPEND), delay = read_number("slow-", name);

    if (log >= 0) {
        dprintf(log, "%s %s %s\n", name, gettid() == getpid() ? "loop" : "worker", details);
        close(log);
    }
    if (delay > 0)
        usleep((unsigned)delay * 1000);
    errno = read_number("fail-", name);
    return errno;
}

int card_call(const char *name)
{
    return card_call_with(name, "");
}

void *card_create(const char *name, size_t size)
{
    return card_call(name) ? NULL : calloc(1, size);
}

int card_destroy(const char *name, void *object)
{
    int result = card_call(name);

    if (result == 0)
        free(object);
    return result;
}

uint32_t card_new_number(void)
{
    static _Atomic uint32_t last = 0x40;

    return ++last;
}
