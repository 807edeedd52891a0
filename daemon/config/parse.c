/* Reads the file, a line at a time, each first tidied of what editors add. */
#include "daemon/base/text.h"
#include "daemon/config/settings.h"
#include "daemon/config/value.h"
#include "util/macros.h"

#include <stdlib.h>
#include <string.h>

#define LINE_MAX_BYTES 190

struct parser {
    const char *cursor;
    const char *end;
    unsigned line;
    struct config *config;
    struct section *section;
    struct error cause;
};

/* Consumes one character and returns its plain form. */
static char next_character(struct parser *parser)
{
    static const struct {
        const char *typed;
        char plain;
    } forms[] = {
        {"\r\n", '\n'},  {"\r", '\n'},    {"\t", ' '},      {"\u00a0", ' '},  {"\ufeff", ' '},
        {"\u201c", '"'}, {"\u201d", '"'}, {"\u2018", '\''}, {"\u2019", '\''},
    };

    for (size_t i = 0; i < ARRAY_SIZE(forms); i++) {
        size_t length = strlen(forms[i].typed);

        if (length <= (size_t)(parser->end - parser->cursor) &&
            memcmp(parser->cursor, forms[i].typed, length) == 0) {
            parser->cursor += length;
            return forms[i].plain;
        }
    }
    return *parser->cursor++;
}

/* Copies the next line without its comment and outer spaces, and returns its length. */
static int tidy_line(struct parser *parser, char line[LINE_MAX_BYTES + 1])
{
    char character, previous = ' ', quote = '\0';
    bool in_comment = false;
    int length = 0;

    while (parser->cursor < parser->end && (character = next_character(parser)) != '\n') {
        if (character == '\0')
            return refuse(&parser->cause, EINVAL, "this is not plain text; save it as UTF-8");
        if (!quote && (character == '#' || character == ';') && strchr(" ]\"'", previous))
            in_comment = true;
        if (in_comment || (!quote && character == ' ' && previous == ' '))
            continue;
        if ((unsigned char)character < ' ' || character == '\x7f')
            return refuse(&parser->cause, EINVAL, "the line has control character %#04x",
                          character);
        if (length == LINE_MAX_BYTES)
            return refuse(&parser->cause, EINVAL,
                          "the line is longer than %d bytes; repeat the key to continue a list",
                          LINE_MAX_BYTES);
        if (character == quote)
            quote = '\0';
        else if (!quote && (character == '"' || character == '\''))
            quote = character;
        line[length++] = previous = character;
    }
    if (length > 0 && previous == ' ')
        length--;
    line[length] = '\0';
    return length;
}

static int parse_header(struct parser *parser, char *header)
{
    char *closing = strchr(header, ']');

    if (!closing || closing[1] != '\0')
        return refuse(&parser->cause, EINVAL, "expected [SECTION] alone on the line");
    *closing = '\0';
    return section_open(parser->config, header, parser->line, &parser->section, &parser->cause);
}

static int parse_assignment(struct parser *parser, char *value)
{
    char *key = value_trim(strsep(&value, "=:"));

    if (!value)
        return refuse(&parser->cause, EINVAL, "expected KEY = VALUE or [SECTION]");
    if (!parser->section)
        return refuse(&parser->cause, EINVAL, "%s comes before any [SECTION]", key);
    return section_set(parser->section, key, value_trim(value), parser->line, &parser->cause);
}

static int parse_lines(struct parser *parser)
{
    while (parser->cursor < parser->end) {
        char line[LINE_MAX_BYTES + 1];
        int result;

        parser->line++;
        result = tidy_line(parser, line);
        if (result > 0)
            result = *line == '[' ? parse_header(parser, line + 1) : parse_assignment(parser, line);
        if (result < 0)
            return result;
    }
    parser->line = 0;
    return sections_finish(parser->config, &parser->cause);
}

static void report(const struct parser *parser, const char *name, struct error *error)
{
    char cause[ERROR_TEXT_SIZE];

    /* The cause quotes the file, and goes to terminals and logs. */
    text_escape(cause, sizeof(cause), parser->cause.text, strlen(parser->cause.text));
    if (parser->line > 0)
        error_format(error, "%s:%u: %s", name, parser->line, cause);
    else
        error_format(error, "%s: %s", name, cause);
}

int config_parse(const char *name, const char *text, size_t length, struct config **config,
                 struct error *error)
{
    struct parser parser = {.cursor = text, .end = text + length};
    int result;

    if (length > CONFIG_MAX_BYTES)
        return refuse(error, EFBIG, "%s: the file is larger than %d bytes", name, CONFIG_MAX_BYTES);
    parser.config = calloc(1, sizeof(*parser.config));
    if (!parser.config)
        return refuse_no_memory(error);
    parser.config->file_name = strdup(name);
    result = parser.config->file_name ? parse_lines(&parser) : refuse_no_memory(&parser.cause);
    if (result < 0) {
        config_free(parser.config);
        report(&parser, name, error);
        return result;
    }
    *config = parser.config;
    return 0;
}

static int load_stream(FILE *stream, const char *name, struct config **config, struct error *error)
{
    char *text = malloc(CONFIG_MAX_BYTES + 1);
    size_t length;
    int result;

    if (!text)
        return refuse_no_memory(error);
    length = fread(text, 1, CONFIG_MAX_BYTES + 1, stream);
    if (ferror(stream))
        result = refuse(error, errno, "%s: %s", name, strerror(errno));
    else
        result = config_parse(name, text, length, config, error);
    free(text);
    return result;
}

int config_load(const char *path, struct config **config, struct error *error)
{
    const char *name = path ? path : CONFIG_DEFAULT_PATH;
    FILE *stream = fopen(name, "re");
    int result;

    if (!stream && !path && errno == ENOENT)
        return config_parse(name, "", 0, config, error);
    if (!stream)
        return refuse(error, errno, "%s: %s", name, strerror(errno));
    result = load_stream(stream, name, config, error);
    fclose(stream);
    return result;
}

void config_free(struct config *config)
{
    if (!config)
        return;
    for (enum section_kind kind = 0; kind < SECTION_KIND_COUNT; kind++) {
        for (size_t i = 0; i < config->of[kind].count; i++)
            section_free(config->of[kind].at[i]);
        free(config->of[kind].at);
    }
    free(config->file_name);
    free(config);
}
