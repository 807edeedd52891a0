#include "daemon/base/log.h"

#include "daemon/base/text.h"
#include "util/list.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SD_JOURNAL_SUPPRESS_LOCATION
#include <systemd/sd-journal.h>

#define LINE_SIZE 1024
#define MAX_QUEUED_LINES 8192

struct line {
    struct list link;
    int level;
    struct log_subject subject;
    unsigned dropped_before;
    char text[];
};

static int threshold = LOG_NOTICE;
static bool to_journal, running;
static pthread_t writer;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct list queue = LIST_INITIALIZER(queue);
static unsigned queued, dropped;
static bool stopping;

static const char *const level_names[] = {
    [LOG_ERR] = "error", [LOG_WARNING] = "warning", [LOG_NOTICE] = "notice",
    [LOG_INFO] = "info", [LOG_DEBUG] = "debug",
};

static void emit(int level, const struct log_subject *subject, const char *text)
{
    char line[LINE_SIZE + 32];
    int length;

    /* The list of fields ends at the first NULL. */
    if (to_journal &&
        sd_journal_send("MESSAGE=%s", text, "PRIORITY=%d", level, "SYSLOG_IDENTIFIER=verbsd",
                        subject->client ? "VERBSD_CLIENT=%" PRIu64 : NULL, subject->client,
                        "VERBSD_CLIENT_PID=%d", subject->pid, "VERBSD_CLIENT_UID=%u", subject->uid,
                        subject->object ? "VERBSD_OBJECT=%#" PRIx64 : NULL, subject->object,
                        NULL) == 0)
        return;
    /* Not through stdio: a writer that is stuck must not hold a lock that exit() wants. */
    length = snprintf(line, sizeof(line), "verbsd: %s: %s\n", level_names[level], text);
    (void)!write(STDERR_FILENO, line, length);
}

static void emit_line(const struct line *line)
{
    char note[64];

    if (line->dropped_before) {
        snprintf(note, sizeof(note), "%u log lines were dropped", line->dropped_before);
        emit(LOG_WARNING, &(struct log_subject){0}, note);
    }
    emit(line->level, &line->subject, line->text);
}

static void *write_lines(void *unused)
{
    pthread_mutex_lock(&lock);
    while (queued || !stopping) {
        struct line *line;

        if (!queued) {
            pthread_cond_wait(&changed, &lock);
            continue;
        }
        line = container_of(list_shift(&queue), struct line, link);
        queued--;
        pthread_mutex_unlock(&lock);
        emit_line(line);
        free(line);
        pthread_mutex_lock(&lock);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static bool stderr_is_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    char own[64];
    struct stat status;

    if (!stream || fstat(STDERR_FILENO, &status) < 0)
        return false;
    snprintf(own, sizeof(own), "%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return strcmp(own, stream) == 0;
}

int log_start(void)
{
    int result;

    to_journal = stderr_is_journal();
    result = pthread_create(&writer, NULL, write_lines, NULL);
    running = result == 0;
    return -result;
}

void log_stop(void)
{
    struct timespec deadline;

    if (!running)
        return;
    pthread_mutex_lock(&lock);
    stopping = true;
    pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    pthread_timedjoin_np(writer, NULL, &deadline);
    running = false;
}

void log_set_level(int level)
{
    const char *name = getenv("VERBSD_LOG_LEVEL");

    threshold = level;
    for (int i = LOG_ERR; name && i <= LOG_DEBUG; i++)
        if (strcasecmp(name, level_names[i]) == 0)
            threshold = i;
}

bool log_enabled(int level)
{
    return level <= threshold;
}

static void enqueue(int level, const struct log_subject *subject, const char *text)
{
    size_t size = strlen(text) + 1;
    struct line *line;

    pthread_mutex_lock(&lock);
    line = queued < MAX_QUEUED_LINES ? malloc(sizeof(*line) + size) : NULL;
    if (line) {
        *line = (struct line){.level = level, .subject = *subject, .dropped_before = dropped};
        memcpy(line->text, text, size);
        list_append(&queue, &line->link);
        queued++;
        pthread_cond_signal(&changed);
    }
    dropped = line ? 0 : dropped + 1;
    pthread_mutex_unlock(&lock);
}

void log_write(int level, const struct log_subject *subject, const char *format, ...)
{
    static const struct log_subject nobody;
    char raw[LINE_SIZE], text[LINE_SIZE];
    va_list arguments;

    if (!log_enabled(level))
        return;
    va_start(arguments, format);
    vsnprintf(raw, sizeof(raw), format, arguments);
    va_end(arguments);
    text_escape(text, sizeof(text), raw, strlen(raw));
    (running ? enqueue : emit)(level, subject ? subject : &nobody, text);
}

bool log_limit_allows(struct log_limit *limit, unsigned burst, unsigned per_second)
{
    uint64_t now = monotonic_ns(), cost = NS_PER_S / per_second;
    uint64_t full_at = MAX(limit->full_at_ns, now) + cost;

    if (full_at - now > burst * cost) {
        limit->suppressed++;
        return false;
    }
    limit->full_at_ns = full_at;
    return true;
}
