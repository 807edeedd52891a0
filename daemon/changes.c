#include "daemon/changes.h"

#include "daemon/base/log.h"

#include <stdlib.h>
#include <string.h>

#define MAX_LOGGED_CHANGES 256

struct setting {
    const char *section, *line; /* `line` is empty for the section's header */
};

/* The lines of config_print(), sorted. */
struct printout {
    char *text;
    struct setting *settings;
    size_t count;
};

static int compare_settings(const void *left, const void *right)
{
    const struct setting *a = left, *b = right;

    return strcmp(a->section, b->section) ?: strcmp(a->line, b->line);
}

static bool print_sorted(const struct config *config, struct printout *printout)
{
    const char *section = "";
    size_t size, lines = 1;
    FILE *stream = open_memstream(&printout->text, &size);

    if (!stream)
        return false;
    config_print(config, stream);
    if (fclose(stream) != 0 || !printout->text)
        return false;
    for (size_t i = 0; i < size; i++)
        lines += printout->text[i] == '\n';
    printout->settings = calloc(lines, sizeof(*printout->settings));
    if (!printout->settings)
        return false;
    for (char *rest = printout->text, *line; (line = strsep(&rest, "\n"));) {
        if (*line == '[')
            section = line;
        if (*line)
            printout->settings[printout->count++] =
                (struct setting){section, line == section ? "" : line};
    }
    qsort(printout->settings, printout->count, sizeof(*printout->settings), compare_settings);
    return true;
}

static void print_change(const char *verb, const struct setting *setting, FILE *stream)
{
    fprintf(stream, "%s %s%s%s\n", verb, setting->section, *setting->line ? " " : "",
            setting->line);
}

static void print_changes(const struct printout *before, const struct printout *after, FILE *stream)
{
    const struct setting *old = before->settings, *old_end = old + before->count;
    const struct setting *new = after->settings, *new_end = new + after->count;

    while (old < old_end || new < new_end) {
        int order = old == old_end ? 1 : -1;

        if (old < old_end && new < new_end)
            order = compare_settings(old, new);
        if (order < 0)
            print_change("removed", old, stream);
        else if (order > 0)
            print_change("added", new, stream);
        old += order <= 0;
        new += order >= 0;
    }
}

char *changes_describe(const struct config *before, const struct config *after)
{
    struct printout old = {0}, new = {0};
    char *changes = NULL;
    size_t size;
    FILE *stream;

    if (print_sorted(before, &old) && print_sorted(after, &new) &&
        (stream = open_memstream(&changes, &size))) {
        print_changes(&old, &new, stream);
        fclose(stream);
    }
    free(old.text);
    free(old.settings);
    free(new.text);
    free(new.settings);
    return changes;
}

void changes_log(const char *changes)
{
    const char *rest = changes;

    if (!*changes)
        log_write(LOG_NOTICE, NULL, "nothing changed");
    for (int i = 0; *rest && i < MAX_LOGGED_CHANGES; i++) {
        const char *line = rest, *end = strchrnul(line, '\n');

        rest = *end ? end + 1 : end;
        log_write(LOG_NOTICE, NULL, "%.*s", (int)(end - line), line);
    }
    if (*rest)
        log_write(LOG_NOTICE, NULL, "more changed than these %d lines", MAX_LOGGED_CHANGES);
}
